"""Fitting an imported checkpoint to the live run, which knows what the other trainer's files leave open."""
