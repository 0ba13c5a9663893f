"""A worker's links to prefillers."""
