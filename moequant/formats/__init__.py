"""How packed weights lie in files."""
