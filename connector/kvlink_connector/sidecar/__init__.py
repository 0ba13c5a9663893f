"""A process's word with its node's sidecar."""
