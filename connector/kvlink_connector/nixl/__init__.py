"""A worker's NIXL agent."""
