"""Tasks. A task computes one table of a lock, for `run` and again for `replay`."""
