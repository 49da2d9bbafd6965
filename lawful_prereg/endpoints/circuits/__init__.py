"""Law-consistency circuits from their stored outputs: the search rule, scores and tables."""
