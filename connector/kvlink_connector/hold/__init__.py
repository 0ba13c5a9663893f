"""What this engine offers to others: leases, and answers to their asks."""
