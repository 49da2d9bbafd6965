"""Typed models of every file. No I/O."""
