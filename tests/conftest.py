import os
from pathlib import Path

import jax
import numpy as np
import pytest

import fpvit
from tests.support import ON_CPU, SMALL_CANVAS, SMALL_RUN, impression

# Tests in this process shard over eight devices. Commands that they start get one.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """Many tests, and the commands that they start, compile the same few steps."""
    folder = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    ON_CPU["JAX_COMPILATION_CACHE_DIR"] = folder
    ON_CPU["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FPVIT_TEST_DATA"):
        pytest.skip("needs real prints: set FPVIT_TEST_DATA")
    return Path(os.environ["FPVIT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def grey() -> np.ndarray:
    return impression(0).image


@pytest.fixture(scope="session")
def prints(tmp_path_factory):
    """16 fingers x 3 impressions."""
    return fpvit.synthesize(tmp_path_factory.mktemp("prints"), fingers=16, impressions=3, seed=7)


@pytest.fixture(scope="session")
def shards(prints, tmp_path_factory):
    return fpvit.prepare(prints, tmp_path_factory.mktemp("shards"), canvas=SMALL_CANVAS)


@pytest.fixture(scope="session")
def run(shards, tmp_path_factory):
    """The workdir of a finished run."""
    workdir = tmp_path_factory.mktemp("runs") / "run"
    fpvit.train("tiny", shards.path, workdir, overrides=SMALL_RUN)
    return workdir
