"""The ranks: their mesh, and keeping them in step or ending them together. No Lightning."""
