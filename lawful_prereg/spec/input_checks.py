"""The names of the checks on what the model is, and on what it reads."""

from typing import Literal

InputCheck = Literal["unused_weights"]
