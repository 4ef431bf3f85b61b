"""Applying a plan to a model, one technique a file. Start at `apply.py`."""
