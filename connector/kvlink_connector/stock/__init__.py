"""All that a fleet with stock engines needs."""
