"""The Triton backend. Importing anything here imports triton, so `dispatch` does it only for weights on a GPU."""
