"""From a draft to a lock: everything resolved, and no forward pass."""
