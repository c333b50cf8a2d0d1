"""The kernels are built and found, and what they cannot take is refused before they run."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.base.native import library
from fpvit.base.native.convolving import Convolution, blurred
from tests.support import ON_CPU


def build_in_use():
    opened = library._library()
    return Path(opened._name).name.split(".")[0] if opened else "numpy"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_install_with_a_compiler_has_the_kernels_of_these_sources(monkeypatch):
    monkeypatch.setenv(library.SETTING, " Portable")
    assert build_in_use() == "portable", "Install fpvit again after a change to its C."
    monkeypatch.setenv(library.SETTING, "avx2")
    features = np._core._multiarray_umath.__cpu_features__
    narrower = "avx2" if features["AVX2"] and features["FMA3"] else "portable"
    assert build_in_use() == narrower
    monkeypatch.setenv(library.SETTING, "")
    assert build_in_use() == ("avx512" if features["AVX512_SKX"] else narrower)


def test_a_build_of_other_sources_is_not_used_and_that_is_said_once(tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(library._FOLDER, tmp_path / "native")
    (folder / "common.h").write_text("changed")
    (folder / "portable.other.so").write_text("This is for another system.")
    monkeypatch.setattr(library, "_FOLDER", folder)
    monkeypatch.setenv(library.SETTING, "AUTO ")  # No other test has cached this spelling.
    with caplog.at_level(logging.WARNING, "fpvit"):
        assert not library.has_kernels() and build_in_use() == "numpy"
    library._chosen.cache_clear()
    assert caplog.text.count("are not built") == 1


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv(library.SETTING, "numpi")
    with pytest.raises(fpvit.InputError, match=r"FPVIT_KERNELS.*numpy"):
        library.has_kernels()


def test_arrays_of_another_type_or_shape_never_reach_a_kernel(kernels):
    kernel = library.Kernel("blur_plane", np.float32, int, int, np.float32, int, np.float32)
    plane = np.zeros((4, 4), np.float32)
    for wrong in (plane.astype(float), plane.T):
        with pytest.raises(TypeError, match="no plain float32 array"):
            kernel(wrong, 4, 4, plane, 1, plane)
    convolution, grid = Convolution(np.zeros((3, 3, 8, 8))), np.zeros((1, 4, 4, 8))
    for wrong in ({"onto": grid[:, :2]}, {"used": (4, 5)}, {"unfolded": True}):
        with pytest.raises(ValueError, match="cannot take"):
            convolution(grid, **wrong)
    for wrong in (grid[..., :4], np.concatenate([grid, grid])):
        with pytest.raises(ValueError, match="cannot take"):
            convolution(wrong)
        with pytest.raises(ValueError, match="cannot take"):
            blurred(wrong, plane[0, :3])


def test_the_commands_of_v2_import_no_large_library(prints, tmp_path):
    first, second = (str(prints / f"000001_{number}.png") for number in (1, 2))
    gallery, model = str(tmp_path / "g.db"), ["--model", "v2"]
    lines = [
        ["compare", first, second, *model],
        ["embed", first, *model, "--out", str(tmp_path / "a.npz")],
        ["template", first, "--out", str(tmp_path)],
        ["quality", first],
        ["enroll", gallery, first, "--id", "ann", *model],
        ["search", gallery, second, "--rerank"],
        ["verify", gallery, "ann", second, "--rerank"],
        ["duplicates", gallery],
        ["remove", gallery, "ann"],
    ]
    code = f"""
import sys
from fpvit.cli.main import main
for line in {lines}:
    assert main(line) == 0, line
    large = {{"jax", "scipy.ndimage", "skimage", "sklearn", "matplotlib"}} & set(sys.modules)
    assert not large, (line, large)
"""
    done = subprocess.run([sys.executable, "-c", code], env=ON_CPU, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("match: score") == 2 and "no match" not in done.stdout
