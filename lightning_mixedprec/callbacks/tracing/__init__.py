"""The parts of `NonFiniteTracer`."""
