"""Running a batch again, in its own precision or in another, to find a cause and to try a fix."""
