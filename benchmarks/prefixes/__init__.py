"""Replicas that share prefixes, beside those that do not: `make bench-prefixes`.

Each cache holds 19,200 tokens. The model is tiny, on the CPU build: a long prompt's token takes 19
to 38 µs to compute, and 1.5 to 3.3 to fetch over loopback. Times are from two clients, and
throughput from eight.

`--trace FILE` replays the first 600 requests of a trace in Mooncake's format, with prompts 32 times
shorter. Of kv-cache-tester's traces, the manual's figures took 25 turns of 24 agents.
"""
