"""Running the user's pinned Python: the only place where a workspace's code is executed."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from lawful_prereg.errors import InvalidInput, LawfulError, Refused, hint, show
from lawful_prereg.seal.canonical import digest_bytes
from lawful_prereg.seal.layout import inside
from lawful_prereg.spec.circuit import TorchModel
from lawful_prereg.spec.lock import Lock

_PINNED = "<pinned> "


def build(lock: Lock, root: Path, file: str, name: str) -> Any:
    """Call `name()` of a pinned file. The very bytes that are executed are the ones hashed."""
    source = inside(root, file).read_bytes()
    if (digest := digest_bytes(source)) != lock.files[file]:
        raise Refused(f"{file}: the pinned file has changed")
    module = ModuleType(f"lawful_pinned_{digest[-16:]}")
    sys.modules[module.__name__] = module
    exec(compile(source, _PINNED + file, "exec", dont_inherit=True), vars(module))
    if not callable(maker := vars(module).get(name)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InvalidInput(
            f"{file}: defines no function or class {show(name)}; {hint(name, known)}"
        )
    return maker()


@contextmanager
def blaming_pinned_code(lock: Lock) -> Iterator[None]:
    """Report a failure inside the user's code or network as theirs, with its line."""
    try:
        yield
    except LawfulError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(_PINNED)]
        in_torch = any(frame.name == "_call_impl" for frame in frames)
        if not (own or (in_torch and isinstance(lock.protocol.model, TorchModel))):
            raise
        place = "the network"
        if own:
            place = f"{own[-1].filename.removeprefix(_PINNED)}: line {own[-1].lineno}"
        raise InvalidInput(
            f"{place}: {type(error).__name__}: {error}. Correct it, then `lawful amend` the study"
        ) from error
