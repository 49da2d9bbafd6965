"""What a stranger can check with no model: integrity, chronology, exposure and proofs."""
