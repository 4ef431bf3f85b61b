"""`NonFiniteTracer` and its parts."""
