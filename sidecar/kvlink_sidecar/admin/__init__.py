"""What the `kvlink` tool and the feeds ask of a sidecar: listings, drains and measurements."""
