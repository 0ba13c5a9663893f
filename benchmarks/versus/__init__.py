"""KVLink beside vLLM's own NixlConnector, on weightless engines with async scheduling, over TCP.

- Stock's threads, which normally spin, are made to sleep. A further arm is stock with the layout
  that KVLink chooses, `VLLM_KV_CACHE_LAYOUT=BLHNC`.
- NIXL can join blocks that lie *in order*, as in a fresh cache. A busy decoder's are *scattered*.
- Pairs of engines differ by more than connectors do. So each side gets new pairs in turns, and a
  figure is the geometric mean of their medians.
- A step is a sleep: 20 ms on a busy decoder (10 with a queue), and 100 ms for each 2,048 tokens of
  a prefill in push mode. There the link carries a chunk in that same time, and the peer is the
  faster of stock's pull and push.
- The *delayed* link adds 1 ms each way between network namespaces. It needs root, uses TCP Reno,
  and carries each segment by itself. First requests there pay for TCP's slow start, which
  `initcwnd 100 initrwnd 100` on the route avoids.

Linking to GPU memory on several NICs may take far longer than here, which stock pays during a
request and KVLink during a start. `make bench-breakdown` times each part of a wait.
"""
