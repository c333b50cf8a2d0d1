import gc
import os
import uuid
from collections import Counter
from pathlib import Path

from fpvit.base.hardware import stand_in_for_cudnn

stand_in_for_cudnn()  # JAX looks for cuDNN when it is imported.

import fsspec
import jax
import numpy as np
import pytest
from fake_buckets import FakeBuckets, on_disk
from filelock import FileLock

import fpvit
from fpvit.base.native import library
from tests.support import KERNEL_BUILDS, ON_CPU, SMALL_CANVAS, SMALL_RUN, impression

# Tests in this process shard over eight devices. Commands that they start get one.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenMP's threads spin while they wait for a core that the other test process has.
os.environ["OMP_NUM_THREADS"] = ON_CPU["OMP_NUM_THREADS"] = "1"
# Child processes get the fake of Cloud Storage too.
os.environ["PYTHONPATH"] = ON_CPU["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("fake_cloud")), os.environ.get("PYTHONPATH")])
)
# Tracing makes many objects, which the collector would walk again and again.
gc.set_threshold(50_000)


# Most of the suite's time is compiling, which these flags halve. An unknown flag is fatal, so the
# second is given only where it is known.
os.environ["XLA_FLAGS"] = ON_CPU["XLA_FLAGS"] = "--xla_backend_optimization_level=1" + (
    " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
)
# The longest files start first, and then those with the most slow tests, so that no process is left
# alone with one at the end.
LONGEST = ("test_reproduce", "test_lowering", "test_training_hosts", "test_full_size", "test_step")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long tests")


def pytest_collection_modifyitems(config, items):
    slow_tests = Counter(item.path for item in items if "slow" in item.keywords)
    items.sort(key=lambda item: (item.path.stem not in LONGEST, -slow_tests[item.path]))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if "slow" in item.keywords])
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that the processes of this test run have in common.

    Set FPVIT_TEST_CACHE to a folder, and later runs find what this one made and compiled.
    """
    if "FPVIT_TEST_CACHE" in os.environ:
        return Path(os.environ["FPVIT_TEST_CACHE"])
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def compile_once(shared):
    """Many tests, and the commands that they start, compile the same few steps."""
    folder = str(shared / "compiled")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    ON_CPU["JAX_COMPILATION_CACHE_DIR"] = folder
    ON_CPU["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def fake_buckets(shared):
    os.environ["FAKE_BUCKETS"] = ON_CPU["FAKE_BUCKETS"] = str(shared / "buckets")
    assert fsspec.get_filesystem_class("gs") is fsspec.get_filesystem_class("gcs") is FakeBuckets


@pytest.fixture
def bucket():
    """The URL of an empty bucket. `fake_buckets.on_disk` gives the place of anything in it."""
    url = f"gs://{uuid.uuid4().hex}"
    on_disk(url).mkdir(parents=True)
    return url


@pytest.fixture(scope="module")
def unoptimised():
    """Halves the compiling again, for programs that run only a few times."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a small evaluation's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture(params=KERNEL_BUILDS)
def kernels(request, monkeypatch):
    """Runs a test with each build of the C kernels."""
    monkeypatch.setenv(library.SETTING, request.param)
    if not library.has_kernels():
        pytest.skip("needs the C kernels")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FPVIT_TEST_DATA"):
        pytest.skip("needs real prints: set FPVIT_TEST_DATA")
    return Path(os.environ["FPVIT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def grey() -> np.ndarray:
    return impression(0).image


@pytest.fixture(scope="session")
def prints(shared):
    """16 fingers x 3 impressions. Whichever process comes first makes this and the next two."""
    with FileLock(shared / "prints.lock"):
        return fpvit.synthesize(shared / "prints", fingers=16, impressions=3, seed=7)


@pytest.fixture(scope="session")
def shards(prints, shared):
    with FileLock(shared / "shards.lock"):
        return fpvit.prepare(prints, shared / "shards", canvas=SMALL_CANVAS)


@pytest.fixture(scope="session")
def run(shards, shared):
    """The workdir of a finished run."""
    with FileLock(shared / "run.lock"):
        if not (shared / "run/checkpoints/6").exists():
            fpvit.train("tiny", shards.path, shared / "run", overrides=SMALL_RUN)
    return shared / "run"
