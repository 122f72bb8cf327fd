"""Results as tables and as self-contained HTML pages. Nothing here needs torch."""
