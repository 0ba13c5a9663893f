"""What a sidecar accepts. Each limit is far above what a real fleet brings."""

MAX_MEMBERS = 10_000
MAX_NAME_BYTES = 253
# A digest of MAX_MEMBERS with the longest names fits, as does a page with one more record.
MAX_PEER_MESSAGE_BYTES = 4 << 20
PAGE_BYTES = 1 << 20
MAX_RECORD_BYTES = 512 << 10
MAX_PAYLOAD_BYTES = 2 << 20
