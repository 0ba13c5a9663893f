"""All that sees vLLM's objects. The other folders take plain data and return decisions."""
