"""A language model's head and loss, computed a few tokens at a time so that the whole logits never exist."""
