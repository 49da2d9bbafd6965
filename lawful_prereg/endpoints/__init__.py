"""From stored rows to verdicts: steps, statistics, rules and selections."""
