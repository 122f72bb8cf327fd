"""The loop, and what surrounds it: a run's inputs, resources and output."""
