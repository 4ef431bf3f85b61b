"""The precision plugin, the loss scale and the gradient pass."""
