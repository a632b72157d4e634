"""Finding a source's files, and reading each file format into text or conversations."""
