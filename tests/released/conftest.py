import pytest

from .calls import copy_data


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Runs each test in a copy of the stored files, with no model chosen by the environment."""
    monkeypatch.delenv("FPVIT_MODEL", raising=False)
    copy_data(tmp_path)
    monkeypatch.chdir(tmp_path)
