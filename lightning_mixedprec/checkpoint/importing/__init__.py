"""Turning another trainer's checkpoint into ours. `imported` then fits the result to a live run."""
