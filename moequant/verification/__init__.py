"""`verify`: whether a checkpoint is whole, and true to its source."""
