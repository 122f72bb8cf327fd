"""Comparing a quantized model with its source."""
