import shutil

import pytest


@pytest.fixture
def few(prints, tmp_path):
    (tmp_path / "few").mkdir()
    for file in prints.glob("00000[12]_[12].png"):
        shutil.copy(file, tmp_path / "few")
    return tmp_path / "few"
