"""Matmuls with packed weights: a plain reference, a CPU backend and a Triton one. `dispatch` chooses among them."""
