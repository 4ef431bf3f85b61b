"""The FSDP2 runtime: what is gathered and reduced, and when. Start at `runtime.py`. No Lightning."""
