"""All language-model work, as one shape of request and three paths that compute it.

A request (`request`) is token ids, edits, and states to read. `runner.Engine` hands requests to:

- `plain`: one forward pass of the untouched model for each request. It defines what is correct.
- `shared`: one pass over the requests' prefix tree, which computes nothing twice.
- `batched`: padded batches, for architectures that cannot share prefixes.

Every path finds its states through the table in `sites` and changes them through `edits`.
"""
