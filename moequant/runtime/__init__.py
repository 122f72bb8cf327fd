"""Running a checkpoint with its weights packed."""
