"""The only subclasses of vLLM's classes: its pull connector, and that connector's two halves."""
