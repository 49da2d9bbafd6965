"""The reads. Each computes the value columns of rows, under whatever edits they have."""
