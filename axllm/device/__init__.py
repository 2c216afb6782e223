"""Layer stacks and drivers: what runs a pass through all layers, and owns the KV cache."""
