"""The side that holds a request's blocks for a reader."""
