"""All language-model work, as one shape of request and three ways to compute it.

`plain` runs one ordinary forward pass for each request and is the definition of correct.
`shared` computes nothing twice. `batched` serves architectures for which sharing is unsound.
"""
