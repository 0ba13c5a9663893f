"""The KVLink daemon and the operator's tool. Imports neither torch, vLLM nor NIXL."""
