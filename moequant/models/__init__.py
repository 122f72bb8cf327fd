"""The family table, and running one layer at a time."""
