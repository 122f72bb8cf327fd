"""What a run will do, and how large its output will be."""
