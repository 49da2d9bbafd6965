"""Digests, the lock, the ledger and the gate."""
