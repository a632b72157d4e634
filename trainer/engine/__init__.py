"""Running a batch: micro-batches and the search for their size, the loss, and the optimizer."""
