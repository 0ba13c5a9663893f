"""How sidecars learn which nodes and engines exist, and which nodes have died. Sans-IO.

Each node has one record, which only it writes, and always whole, so no deletion can get lost. Of
two records the higher generation wins (the wall clock at the sidecar's start), and then the higher
version. The messages are in peer.proto.

- `rings`, `neighbours`: each node dials and watches the next node on three hash rings.
- `protocol`: news is pushed along those streams at once. Each second's ping carries a hash of what
  its sender knows. If the hashes keep differing, digests show each side what the other lacks.
- `members`, `suspicion`: a watcher that loses its neighbour accuses it, and every node starts its
  own timer. A suspect clears itself with a new version of its record, even after it was declared
  dead. Accusations and answers travel through other nodes, so one broken path kills nobody.
- `seeds`: nodes that are gone are still dialled, so that a partition of any length heals.
- `admission`: a dialler names the node that it wants, as another may have that address by now.

The streams use TCP, so a node that receives no packets cannot send either, and is declared dead.
tests/cores/test_gossip_scenarios.py has a scenario for each hazard.
"""
