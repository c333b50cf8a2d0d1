import contextlib
import shutil

import pytest

from fpvit.base import storage
from fpvit.data.dataset import UNFINISHED
from fpvit.data_prep import shard_writer


@pytest.fixture
def few(prints, tmp_path):
    (tmp_path / "few").mkdir()
    for file in prints.glob("00000[12]_[12].png"):
        shutil.copy(file, tmp_path / "few")
    return tmp_path / "few"


@pytest.fixture
def stopped_in(monkeypatch):
    """Makes a block in which Ctrl-C comes when a set's assembly calls the named function."""

    @contextlib.contextmanager
    def block(name):
        def stop(path, *more):
            if path.parent.name != UNFINISHED:  # A shard's receipt comes before the assembly.
                raise KeyboardInterrupt
            real(path, *more)

        module = storage if name == "write_document" else shard_writer
        real = getattr(module, name)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(module, name, stop)
            yield

    return block
