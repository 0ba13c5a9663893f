"""KVLink beside vLLM's own NixlConnector. docs/performance.md has the method."""
