"""Records on disk, and tables that users bring."""
