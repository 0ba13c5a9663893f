"""Membership and gossip, sans-IO: messages, time and randomness go in, and actions come out."""
