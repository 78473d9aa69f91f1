"""vLLM's KV connectors, which run in vLLM's own environment."""
