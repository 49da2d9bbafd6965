"""The name under which the benchmarks import `cpu.linear`."""

from lawful_prereg.engine.cpu import linear

__all__ = ["linear"]
