"""A study in words and figures, generated from its lock and records."""
