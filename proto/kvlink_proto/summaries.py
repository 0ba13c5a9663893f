"""What connectors and sidecars agree on about the summaries of engines' caches."""

BEAT = 0.15  # Seconds between a busy engine's summaries.
ANCHOR_BYTES = 8
MAX_ANCHORS = 1 << 15  # Eight million tokens. Of a larger cache, the newest are listed.
