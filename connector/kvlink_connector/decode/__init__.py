"""The side that reads a request's blocks."""
