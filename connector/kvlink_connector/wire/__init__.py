"""What passes between engines, and between a scheduler and its workers."""

# Engines pair only if this is equal. Raise it when a ticket, a payload, a notification or a
# fingerprint changes its form or its meaning.
WIRE_VERSION = 3
