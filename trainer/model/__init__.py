"""The decoder, its loss, and Hugging Face import and export."""
