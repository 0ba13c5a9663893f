"""Replicas that share prefixes, beside those that do not: `make bench-prefixes`."""
