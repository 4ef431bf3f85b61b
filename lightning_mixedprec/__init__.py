"""FSDP2 mixed precision for PyTorch Lightning: 16-bit speed with fp32 results."""
