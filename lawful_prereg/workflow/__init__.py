"""The Workspace and its verbs."""
