"""Calibration text and the statistics gathered from it."""
