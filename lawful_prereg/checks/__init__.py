"""Design and leakage checks, used by `freeze` and again by `audit`."""
