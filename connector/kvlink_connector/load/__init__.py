"""What this engine takes from others."""
