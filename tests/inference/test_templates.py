"""Tests templates as bytes and files. tests/stored/templates holds samples of format version 1.

`fpvit template tests/released/data/prints --model v1` made them. Never remake them.
"""

import dataclasses
import io
import json
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import fpvit
from fpvit.base.mesh import local_mesh
from fpvit.cli.main import main
from fpvit.front_ends.resolver import find_sources
from fpvit.inference.extraction import extract
from fpvit.inference.model import load_model, save_model
from fpvit.inference.model_files import ModelIdentity
from fpvit.inference.scoring import stacked
from fpvit.matching import local_on_devices
from fpvit.matching.features import used_minutiae
from fpvit.matching.local_on_cpu import match_in_numpy
from fpvit.matching.matcher import Calibration, Matcher
from fpvit.prints.canvas import Canvas
from tests.support import ON_CPU

TESTS = Path(__file__).parents[1]
RELEASED, STORED = TESTS / "released/data", TESTS / "stored/templates"
OTHER_MODEL = TESTS / "stored/v1/fused"
IMAGES, FILES = sorted((RELEASED / "prints").glob("*.png")), sorted(STORED.glob("*.fpt"))
GOLDEN = dict(np.load(RELEASED / "scores.npz"))
MODES = {
    "embedding": {"rerank": False},
    "rerank": {"rerank": True},
    "minutiae": {"minutiae_only": True},
}


@pytest.fixture(scope="module")
def embedder():
    return fpvit.load("v1", workers=1)


@pytest.fixture(scope="module")
def made(embedder):
    return embedder.template(IMAGES[:2])


@pytest.fixture(scope="module")
def other():
    return fpvit.load(OTHER_MODEL, workers=1).template(IMAGES[0])


def resealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def random_template(rng, width, size_px, noise):
    side = size_px // 4
    mask = rng.random((side, side)) < rng.choice([0, 0.5, 0.99, 1])
    field = np.cumsum(rng.normal(0, noise, (side, side, 3)), axis=0).astype(int) % 256
    rows = rng.uniform(0, [size_px, size_px, 6.28, 1, 1], (rng.choice([0, 40, 300]), 5))
    local = Canvas(
        mask=mask.astype(np.uint8),
        ridge_field=(field * mask[..., None]).astype(np.uint8),
        minutiae=rows.astype(np.float32),
    )
    vector = rng.normal(size=width).astype(np.float32)
    model = ModelIdentity(rng.bytes(32).hex(), width, fpvit.CanvasSettings(size_px=size_px))
    return fpvit.Template("a", model, vector / np.linalg.norm(vector), local, "iso", 12.5)


@pytest.mark.parametrize("mode", MODES)
def test_stored_templates_give_the_released_scores_of_their_images(mode):
    found = fpvit.score(STORED, **MODES[mode])
    assert found.names == [image.stem for image in IMAGES]
    np.testing.assert_allclose(found.scores, GOLDEN[mode], atol=2e-3)


@pytest.mark.parametrize("mode", MODES)
def test_a_template_in_any_form_gives_the_result_of_its_image(mode, embedder, made):
    expected = embedder.compare(*IMAGES[:2], **MODES[mode])
    first, second = made
    content = first.to_bytes()
    assert len(content) <= 4000 and fpvit.Template.from_bytes(content).to_bytes() == content
    for given in (first, content, io.BytesIO(content), fpvit.Fingerprint(content, name="a")):
        found = fpvit.compare(given, second, **MODES[mode])
        assert found.score == pytest.approx(expected.score, abs=2e-4)
        assert dataclasses.replace(found, score=expected.score) == expected
    assert expected.quality == (first.quality, second.quality) and 0 < first.quality <= 100


def test_random_templates_fit_and_come_back():
    rng = np.random.default_rng(0)
    for _ in range(40):
        noise = rng.choice([0.3, 3])
        made = random_template(
            rng, int(rng.choice([1, 25, 768])), int(rng.choice([36, 224])), noise
        )
        read = fpvit.Template.from_bytes(made.to_bytes())
        assert len(made.to_bytes()) <= 4000
        assert (read.name, read.model, read.quality) == ("", made.model, 12.5)
        assert read.embedding @ made.embedding > 0.9999
        np.testing.assert_array_equal(read.local["mask"], made.local["mask"])
        gaps = (read.local["ridge_field"] - made.local["ridge_field"]).view(np.int8)[..., ::2]
        assert np.abs(gaps).max() <= (0 if made.model.canvas.size_px == 36 else 8)
        used = used_minutiae(made.local, made.model.canvas)
        np.testing.assert_allclose(read.local["minutiae"][:, [0, 1, 2, 4]], used, atol=2e-3)
    with pytest.raises(fpvit.InputError, match="too few for the model"):
        random_template(rng, 4096, 224, 1).to_bytes()


def test_any_flipped_bit_or_cut_is_refused():
    content = FILES[0].read_bytes()
    for at in range(len(content)):
        flipped = bytearray(content)
        flipped[at] ^= 1 << at % 8
        for damaged in (flipped, content[:at]):
            with pytest.raises(fpvit.InputError, match="damaged"):
                fpvit.Template.from_bytes(damaged)
    with pytest.raises(fpvit.InputError, match=r"format version 99.*Upgrade"):
        fpvit.Template.from_bytes(resealed(content[:4] + bytes([99]) + content[5:-4]))


def test_nonsense_with_a_right_checksum_gives_a_template_or_a_message():
    rng, content, refused = np.random.default_rng(0), FILES[0].read_bytes()[:-4], 0
    for _ in range(600):
        body = bytearray(content[: rng.choice([len(content), rng.integers(130, len(content))])])
        body[rng.integers(4, rng.choice([130, len(body)]))] = rng.integers(256)
        try:
            read = fpvit.Template.from_bytes(resealed(bytes(body)))
            assert np.linalg.norm(read.embedding) == pytest.approx(1)
        except fpvit.InputError:
            refused += 1
    assert 300 < refused < 600


def test_templates_of_two_models_are_refused_naming_both(embedder, other, tmp_path):
    for attempt in (
        lambda: fpvit.compare(FILES[0], other),
        lambda: fpvit.compare(other, other, "v1"),
        lambda: fpvit.compare(other, IMAGES[0], "v1"),
        lambda: fpvit.score([FILES[1], other]),
        lambda: embedder.compare(FILES[0], other.to_bytes()),
        lambda: fpvit.Gallery(tmp_path / "a.db", "v1").enroll(other),
    ):
        with pytest.raises(fpvit.InputError, match=rf"(?=.*\bv1\b)(?=.*{other.model})"):
            attempt()


def test_only_a_model_sets_the_threshold(other, tmp_path):
    alone = fpvit.compare(other, other, rerank=True)
    assert alone.match is None
    model = load_model(OTHER_MODEL)
    calibration = dataclasses.replace(model.calibration, thresholds={"rerank": {"0.001": 0.7}})
    save_model(dataclasses.replace(model, calibration=calibration), tmp_path)
    decided = fpvit.compare(other, other, tmp_path, rerank=True)
    assert (decided.score, decided.threshold, decided.match) == (alone.score, 0.7, True)
    # This bundle is older than the key "identity".
    assert fpvit.compare(other, other, OTHER_MODEL, rerank=True).score == alone.score


def test_the_command_writes_files_that_mix_with_images(embedder, tmp_path, capsys):
    shutil.copy(IMAGES[0], tmp_path)
    arguments = ["template", *IMAGES[:3], "--model", "v1", "--out", tmp_path]
    assert main(list(map(str, arguments))) == 0 and "3 template(s)" in capsys.readouterr().out
    (tmp_path / "000002_2.fpt").write_bytes(FILES[3].read_bytes()[:-1])
    found = embedder.score([tmp_path, FILES[4].read_bytes(), IMAGES[5].read_bytes()])
    assert found.names == [*(image.stem for image in IMAGES[:4]), "4", "5"]
    assert "000002_2.fpt is damaged" in found.failed["000002_2"] and len(found.failed) == 1
    kept = np.ix_(*[[0, 1, 2, 4, 5]] * 2)
    np.testing.assert_allclose(found.scores[kept], GOLDEN["embedding"][kept], atol=2e-3)
    assert main(["info", str(FILES[0])]) == 0 and "model           v1" in capsys.readouterr().out
    assert main(["compare", str(FILES[0]), str(tmp_path / "000002_2.fpt")]) == 2


def test_templates_and_minutiae_files_are_matched_without_jax():
    program = f"""
import sys
sys.modules["jax"] = None
import fpvit
from fpvit.cli.main import main
print(fpvit.score({str(STORED)!r}, rerank=True).scores[0, 1])
main(["compare", {str(FILES[0])!r}, {str(FILES[1])!r}, "--rerank", "--json"])
main(["compare", {str(FILES[0])!r}, {str(RELEASED / "minutiae/iso/000001_2.iso")!r}, "--json"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=ON_CPU)
    assert done.returncode == 0, done.stderr
    score, pair, with_file = map(json.loads, done.stdout.splitlines())
    assert [score, pair["score"]] == pytest.approx([GOLDEN["rerank"][0, 1]] * 2, abs=2e-3)
    assert pair["match"] is with_file["match"] is True


@pytest.mark.slow
def test_numpy_and_jax_agree_and_new_sizes_compile_nothing(monkeypatch):
    templates = list(map(fpvit.Template.from_bytes, FILES))
    features = stacked(templates * 4, templates[0].model, "minutiae").local
    expected = local_on_devices.match_all(features, local_mesh())
    monkeypatch.setattr("fpvit.matching.local_on_cpu._KEPT", 4)
    np.testing.assert_allclose(match_in_numpy(features[:6]), expected[:6, :6], atol=1e-4)
    np.testing.assert_allclose(
        match_in_numpy(features[:6], features[:2]), expected[:6, :2], atol=1e-4
    )
    programs = local_on_devices._describe, local_on_devices._score
    compiled = [program._cache_size() for program in programs]
    for count in (2, 3, 7, 19, 23):
        some = stacked((templates * 4)[:count], templates[0].model, "rerank")
        some.match(Matcher("rerank", Calibration()))
    assert [program._cache_size() for program in programs] == compiled


@pytest.mark.slow
def test_threads_share_a_warm_embedder_and_compile_nothing(embedder, caplog):
    def work(index):
        return embedder.compare(IMAGES[index], FILES[0], rerank=True).score

    embedder.warm_up()
    with jax.log_compiles():
        work(0)
    assert "Compiling" not in caplog.text
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(work, range(6))), GOLDEN["rerank"][0], atol=2e-3)


@pytest.mark.slow
def test_templates_of_real_prints_give_the_scores_of_their_images(real_data):
    model = load_model("v1")
    images = sorted((real_data / "fvc/FVC2004_DB1_B").glob("*.tif"))[3:11]
    exact = [one.product for one in extract(model, find_sources(images)) if one.product]
    read = [fpvit.Template.from_bytes(template.to_bytes()) for template in exact]
    for scoring in MODES:
        sets = (stacked(templates, model.identity, scoring) for templates in (exact, read))
        scores = (one.match(Matcher(scoring, model.calibration)) for one in sets)
        np.testing.assert_allclose(*scores, atol=1e-3)
