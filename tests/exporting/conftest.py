import pytest
from filelock import FileLock

import fpvit


@pytest.fixture(scope="session")
def v1_onnx(shared):
    """v1 as ONNX. Converting it is slow, so whichever process comes first does that."""
    out = shared / "v1_onnx/model.onnx"
    with FileLock(shared / "v1_onnx.lock"):
        return out if out.exists() else fpvit.export(out, "v1")
