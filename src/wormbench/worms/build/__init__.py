"""Build a benchmark from recordings."""
