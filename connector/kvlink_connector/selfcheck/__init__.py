"""Tries KVLink's own use of NIXL on this machine, with neither vLLM nor a sidecar."""
