"""Going on at the same place in the data, with the same random numbers."""
