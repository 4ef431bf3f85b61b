"""`FSDP2Strategy`, which passes Lightning's hooks on to the packages below. Start at `fsdp2.py`."""
