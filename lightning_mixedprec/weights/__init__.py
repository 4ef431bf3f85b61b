"""Giving weights their first values, from files or by initialising them, one shard at a time."""
