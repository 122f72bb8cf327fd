"""What a model is, what serving it takes, and whether its routing is healthy."""
