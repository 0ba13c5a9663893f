"""What a sidecar shows of itself: listings, metrics and its log."""
