"""The activations in `plan`: the real strategy trains a few steps as one rank of many, on tensors with no values."""
