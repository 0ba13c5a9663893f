"""What a sidecar shows of itself: listings, findings, metrics and its log."""
