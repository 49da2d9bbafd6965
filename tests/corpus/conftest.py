import shutil
from pathlib import Path

import pytest

from lawful_prereg import Workspace


@pytest.fixture
def stored(tmp_path):
    return Workspace(
        shutil.copytree(Path(__file__).parent / "format-1/workspace", tmp_path / "stored")
    )
