"""Functions from tensors to tensors, with a leading expert axis."""
