"""Paths, atomic replacement and host memory."""
