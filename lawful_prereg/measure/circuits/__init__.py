"""Law-consistency circuits on any PyTorch network: all that runs the network.

What needs no network, the search rule and the scores, is in `endpoints.circuits`.
"""
