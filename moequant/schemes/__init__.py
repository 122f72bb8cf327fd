"""Number formats, and weights packed in them."""
