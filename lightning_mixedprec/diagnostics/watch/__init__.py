"""What the diagnostic callbacks share: a view of each operation of a step, and of where it runs."""
