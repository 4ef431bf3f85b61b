"""Putting saved weights, optimizer state and gradients into a live run."""
