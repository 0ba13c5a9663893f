"""What a sidecar decides. No module here has a clock, a lock or a socket."""
