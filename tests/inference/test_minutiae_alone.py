"""Tests minutiae files that come with no image."""

import io
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.evaluation.verification import roc_of_scores
from fpvit.inference.decisions import FILE_AND_IMAGE, TWO_FILES
from fpvit.prints.canvas import FRONT_ENDS
from tests.benchmarks.minutiae_alone import GENUINE, fvc_scores

RELEASED = Path(__file__).parents[1] / "released/data"
MINUTIAE = RELEASED / "minutiae"
MATES = np.arange(6)[:, None] // 2 == np.arange(6) // 2


def test_files_of_any_format_tell_mates_from_others():
    iso = fpvit.score(MINUTIAE / "iso").scores
    np.testing.assert_array_equal(iso >= TWO_FILES["0.001"], MATES)
    for name in ("xyt", "xyt-m1"):
        np.testing.assert_allclose(
            fpvit.score(MINUTIAE / name, minutiae_format=name).scores, iso, atol=0.05
        )
    content = (MINUTIAE / "iso/000001_2.iso").read_bytes()
    for first in (MINUTIAE / "xyt/000001_1.xyt", (MINUTIAE / "xyt/000001_1.xyt").read_bytes()):
        result = fpvit.compare(first, io.BytesIO(content))
        assert result.score == pytest.approx(iso[0, 1], abs=0.05)
        assert result.match and 1 <= result.threshold / TWO_FILES["0.001"] <= 1.38


def test_only_files_that_cover_a_large_area_get_the_stored_threshold():
    rows = np.random.default_rng(0).integers([0, 0, 0], [400, 500, 360], (60, 3))
    thresholds = []
    for kept in (rows, rows[rows[:, :2].max(1) < 170]):
        file = "".join(f"{x} {y} {angle}\n" for x, y, angle in kept).encode()
        thresholds.append(fpvit.compare(file, file).threshold / TWO_FILES["0.001"])
    assert thresholds == pytest.approx([1, 1.38])


def test_the_score_does_not_depend_on_place_rotation_or_resolution(tmp_path):
    first, mate = (MINUTIAE / f"xyt/000001_{number}.xyt" for number in (1, 2))
    x, y, degrees, quality = np.loadtxt(mate).T
    moved = 2 * (x + 1j * y) * np.exp(1j * np.radians(130)) + 3000 + 2000j
    rows = np.column_stack([moved.real, moved.imag, (degrees + 130) % 360, quality])
    np.savetxt(tmp_path / "a.xyt", rows, "%.0f")
    found = fpvit.compare(first, fpvit.Fingerprint(tmp_path / "a.xyt", ppi=1000))
    assert found.score == pytest.approx(fpvit.compare(first, mate).score, abs=0.03)


def test_a_file_against_an_image_has_its_own_threshold():
    embedder, image = fpvit.load("v1"), RELEASED / "prints/000001_1.png"
    mate, other = (MINUTIAE / f"xyt-m1/00000{finger}_2.xyt" for finger in (1, 2))
    result = embedder.compare(image, mate, minutiae_format="xyt-m1")
    strict = embedder.compare(image, mate, minutiae_format="xyt-m1", far=1e-5)
    stored = FILE_AND_IMAGE[1]["0.00001"] / FILE_AND_IMAGE[1]["0.001"]
    assert result.match and strict.threshold / result.threshold == pytest.approx(stored)
    template = embedder.template(image)
    found = fpvit.compare(mate, template, minutiae_format="xyt-m1")
    assert (found.score, found.threshold) == (
        pytest.approx(result.score, abs=1e-3),
        result.threshold,
    )
    assert fpvit.compare(template, other, minutiae_format="xyt-m1").match is False
    with pytest.raises(fpvit.InputError, match="has no embedding"):
        embedder(mate)


def test_every_front_end_has_thresholds():
    assert set(FILE_AND_IMAGE) == set(FRONT_ENDS)


def test_too_few_minutiae_are_refused_and_degenerate_ones_match_nothing():
    real = MINUTIAE / "iso/000001_1.iso"
    with pytest.raises(fpvit.InputError, match="has 2 minutiae"):
        fpvit.compare(b"10 10 10 50\n50 50 200 50\n", real)
    for rows in (b"10 10 200 50\n" * 200, b"0 0 10 50\n9000 0 200 50\n0 9000 300 50\n"):
        assert fpvit.compare(rows, real).match is False


def test_real_records_of_other_vendors_are_compared(real_data):
    formats = real_data / "formats"
    records = sorted((formats / "iso19794_2").glob("*.ist"))
    others = [formats / "ansi378/fmr.ansi2004", formats / "later_editions/iso19794_2_2011.iso"]
    scores = fpvit.score([*records, *(f"{file}#left-index" for file in others)]).scores
    assert scores[-2:, :-2].max() < TWO_FILES["0.0001"] < np.diag(scores).min()
    assert fpvit.compare(records[1], records[1].with_suffix(".pgm"), "v1", far=1e-6)


@pytest.mark.slow
def test_nbis_minutiae_match_better_than_with_bozorth3(real_data, tmp_path):
    name = "FVC2002_DB1_B"
    file = real_data / f"peers/nbis_scores/{name}.csv"
    (theirs,) = fpvit.evaluate(scores=file, out=tmp_path)["systems"].values()
    assert roc_of_scores(fvc_scores(real_data, name), GENUINE).eer < theirs["eer"]
