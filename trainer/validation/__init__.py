"""What is scored when, how, and what follows from the scores."""
