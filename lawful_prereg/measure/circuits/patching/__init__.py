"""Patching the heads and MLPs of any PyTorch network.

`plain` runs one hooked forward pass for each patched set and is the definition of correct.
`cached` computes nothing twice.
"""
