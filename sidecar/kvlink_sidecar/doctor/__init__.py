"""`kvlink doctor`: every check, its remedy, and the surveys of other nodes that it needs."""
