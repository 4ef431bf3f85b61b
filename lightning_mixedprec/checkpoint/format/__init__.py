"""The bytes of a checkpoint, in both formats."""
