"""How a batch is cut to fit in memory, without changing what it computes."""
