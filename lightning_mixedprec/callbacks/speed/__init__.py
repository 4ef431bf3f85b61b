"""What `SpeedMonitor` measures: the time of a run, and the work of its batches."""
