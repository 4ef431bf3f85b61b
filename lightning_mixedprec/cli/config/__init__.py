"""What `plan` and `compare` are pointed at: a config file, a class or a transformers model."""
