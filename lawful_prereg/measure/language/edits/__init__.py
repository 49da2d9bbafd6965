"""The sources of edits. Each says which edits a row of a table makes."""
