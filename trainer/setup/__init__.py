"""The only wiring: reads a whole recipe, builds each part from its section, and connects them."""
