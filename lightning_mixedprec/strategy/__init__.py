"""The FSDP2 strategy and the steps by which it applies a plan."""
