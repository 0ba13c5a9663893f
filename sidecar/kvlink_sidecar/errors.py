class StartupError(Exception):
    """Why the sidecar cannot start, in one line that is meant for the operator."""
