"""Devices, processes, threads and the other things that every part needs."""
