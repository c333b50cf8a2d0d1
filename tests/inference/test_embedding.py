import subprocess
import sys

import numpy as np
import pytest

import fpvit
from tests.rounding import assert_same_but_for_rounding
from tests.support import ON_CPU, save


def test_an_embedding_does_not_depend_on_its_neighbours(prints, run):
    files = sorted(prints.glob("*.png"))[:12]
    together = fpvit.embed(files, run)
    assert together.paths == [str(file) for file in files]
    assert_same_but_for_rounding(np.linalg.norm(together.embeddings, axis=1), 1, terms=24)
    assert np.abs(together.embeddings[9] - together.embeddings[0]).max() > 0.01
    assert_same_but_for_rounding(
        fpvit.embed(files[9], run).embeddings, together.embeddings[9:10], terms=256
    )
    assert_same_but_for_rounding(
        fpvit.embed(files[::-1], run).embeddings[::-1], together.embeddings, terms=256
    )


def test_images_that_fail_get_no_embedding(grey, run, tmp_path, caplog):
    noise = np.random.default_rng(0).integers(0, 256, grey.shape, np.uint8)
    for name, image in {"blank": 0 * grey, "good": grey, "noise": noise}.items():
        save(image, tmp_path / f"{name}.png")
    fpvit.embed(tmp_path, run).save(tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz", allow_pickle=False) as saved:
        assert saved["embeddings"].shape == (1, 24)
        assert saved["paths"].tolist() == [str(tmp_path / "good.png")]
        assert saved["failed"][:, 0].tolist() == ["blank", "noise"]
    assert "skipped noise: no fingerprint ridges" in caplog.text
    with pytest.raises(fpvit.InputError, match="blank: the image is blank"):
        fpvit.embed([tmp_path / "blank.png", tmp_path / "noise.png"], run)


def test_minutiae_from_another_extractor_are_used_with_a_warning(grey, run, tmp_path, caplog):
    image = save(grey, tmp_path / "a.png", dpi=(500, 500))
    (tmp_path / "a.xyt").write_text("180 200 45 90\n150 220 90 90\n200 170 10 90\n")
    ours = fpvit.embed(image, run).embeddings
    assert not caplog.text
    theirs = fpvit.embed(image, run, minutiae=tmp_path, minutiae_format="xyt").embeddings
    assert np.abs(ours - theirs).max() > 0.01
    assert "trained on other minutiae" in caplog.text


def test_stripes_are_refused_for_want_of_minutiae(run, tmp_path):
    stripes = np.tile(128 + 100 * np.cos(np.arange(300) * 2 * np.pi / 9), (300, 1))
    file = save(stripes.astype(np.uint8), tmp_path / "stripes.png")
    with pytest.raises(fpvit.InputError, match="not a fingerprint"):
        fpvit.embed(file, run)
    with pytest.raises(fpvit.InputError, match="it has 0 minutiae"):
        fpvit.embed(file, run, allow_unusable=True)


@pytest.mark.parametrize(
    ("call", "barred"),
    [
        # Optax cannot be kept out: Flax imports it.
        ("embed(image, run)", ["tensorflow_datasets", "grain", "orbax.checkpoint"]),
        ("write_minutiae(image, 'out')", ["jax"]),
    ],
)
def test_light_work_imports_no_heavy_library(call, barred, prints, run, tmp_path):
    script = f"import sys, fpvit; image, run = sys.argv[1:]; fpvit.{call}; print(*sys.modules)"
    line = [sys.executable, "-c", script, prints / "000001_1.png", run]
    modules = subprocess.check_output(line, cwd=tmp_path, env=ON_CPU, text=True).split()
    assert "fpvit.front_ends.v2.single_print" in modules
    assert not set(barred) & set(modules)
