"""What passes between engines, and between a scheduler and its workers."""
