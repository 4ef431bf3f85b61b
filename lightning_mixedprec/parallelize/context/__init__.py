"""Context parallelism: each rank of a group takes a stretch of the tokens through the blocks."""
