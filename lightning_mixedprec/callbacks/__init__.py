"""One callback a file. `speed` has the parts of `SpeedMonitor`."""
