"""One update: its batch, its learning rate, the optimizer and what is logged about it."""
