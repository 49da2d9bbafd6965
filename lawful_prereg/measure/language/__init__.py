"""The measurements on a language model: each row is a prompt, its edits, and what is read."""
