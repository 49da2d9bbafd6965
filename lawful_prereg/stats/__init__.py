"""Arrays in, numbers out. Nothing here knows of studies, and only the work on vectors and
graphs uses BLAS, whose last digits can depend on the number of threads."""

METHODS = {
    "steps": 1,
    "stream": 1,
    "statistics": 1,
    "bootstrap": 2,
    "clopper_pearson": 1,
    "sign_flip": 1,
    "permutation": 2,
    "student": 1,
    "score": 1,
    "multiplicity": 1,
    "consistency": 1,
    "circuit_search": 1,
}
"""A lock records these. A change to what a method returns for any input needs a new version, with
the old one kept for the locks that name it."""
