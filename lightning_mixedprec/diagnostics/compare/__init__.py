"""The parts of `lightning-mixedprec compare`."""
