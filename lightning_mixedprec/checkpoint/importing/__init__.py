"""Turning another trainer's checkpoint into ours. `after_import` then fits the result to a live run."""
