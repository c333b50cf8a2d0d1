"""Real inputs on which a decision is easily wrong."""

import re
from dataclasses import replace

import numpy as np
import pytest

import fpvit
from fpvit.front_ends.resolver import one_source
from fpvit.front_ends.sources import load_print
from fpvit.prints.files import prints_in, read_print
from tests.front_ends.support import FRONT_ENDS, outcome_of, resized

both = pytest.mark.parametrize("front_end", FRONT_ENDS)


def likely_ppi(text, in_use):
    found = re.search(rf"at {re.escape(in_use)}, but its ridges suggest about (\d+) ppi", text)
    assert found and "--ppi" in text, text
    return int(found[1])


@both
def test_non_prints_are_refused(real_data, front_end):
    files = sorted((real_data / "faults/not_prints").iterdir())
    failures = [outcome_of(file, front_end).failure for file in files]
    assert ["not a fin" in text and "suggest" not in text for text in failures] == [True] * 4


@pytest.mark.parametrize("folder", ["fragments", "fingertips", "fingertips_larger"])
def test_parts_of_two_fingers_never_match_and_give_no_bare_vectors(real_data, folder):
    files, model = sorted((real_data / "faults" / folder).iterdir()), fpvit.load()
    templates = model.template(files)
    for scoring in ({}, {"rerank": False}, {"bits": True}, {"minutiae_only": True}):
        assert model.compare(*files, **scoring).match is False
        assert model.compare(*templates, **scoring).match is False
    for prints in (files, templates):
        assert ["too small" in one.failure for one in model.stream(prints)] == [True, True]
        assert len(model(prints, allow_unusable=True)) == 2


@pytest.mark.parametrize("name", ["thermal", "small_capacitive"])
def test_a_clear_print_of_an_unusual_sensor_matches_its_mate(real_data, name):
    folder = real_data / "faults/refused"
    assert fpvit.compare(folder / f"{name}.png", folder / f"{name}_mate.png").match
    assert outcome_of(folder / f"{name}.png", 1).failure == ""


def test_a_rolled_print_is_one_finger_whichever_way_it_lies(real_data):
    grey = read_print(real_data / "faults/refused/rolled.png").grey
    assert all(fpvit.quality([grey, grey[::-1].copy(), np.rot90(grey).copy()], workers=1))


def test_a_stranger_beside_a_trace_matches_only_their_own_finger(real_data, tmp_path):
    folder, model = real_data / "fvc/FVC2002_DB1_B", fpvit.load()
    file = real_data / "faults/residue/stranger_over_residue.png"
    gallery = fpvit.Gallery(tmp_path / "people.db", workers=1)
    for id in ("104", "107"):
        gallery.enroll([folder / f"{id}_{n}.tif" for n in (1, 2)], id=id)
    for probe in (file, model.template(file).to_bytes()):
        for scoring in ({}, {"rerank": False}, {"bits": True}, {"minutiae_only": True}):
            assert model.compare(probe, folder / "104_1.tif", **scoring).match is False
        assert gallery.verify("107", probe) and not gallery.verify("104", probe)
        (found,) = gallery.search(probe)
        assert found.id == found.candidates[0].id == "107"
        assert gallery.search(probe, rerank=False)[0].id != "104"
        with pytest.raises(fpvit.InputError, match="the trace of another"):
            model(probe)
    # Nor does the last finger log in as somebody who was enrolled beside its trace.
    gallery.enroll(file, id="stranger")
    assert not gallery.verify("stranger", folder / "104_1.tif")
    assert all("104" not in (one.id, one.other_id) for one in gallery.duplicates())
    (alone,) = fpvit.quality(real_data / "faults/residue/residue_alone.png")
    assert alone.reasons[0].startswith("too faint")


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (("500.bmp", "700_says_nothing.png"), "700_says_nothing is about 1.4 times as large"),
        (("stretched.png", "stretched_mate.bmp"), "stretched is about 1.6 times as long"),
    ],
)
def test_mates_at_different_scales_match_with_a_warning(real_data, names, said, caplog, tmp_path):
    first, second = (real_data / "faults/scale" / name for name in names)
    # A better model may match them as they are, and then has nothing to warn of.
    assert fpvit.compare(first, second, "v2") and said in caplog.text
    assert fpvit.compare(first, second) and fpvit.compare(second, first)
    gallery = fpvit.Gallery(tmp_path / "people.db", workers=1)
    gallery.enroll([first, real_data / "faults/refused/thermal.png"])
    assert gallery.search(second)[0].id == first.stem


@both
def test_a_300_ppi_sensor_is_told_its_resolution(real_data, front_end):
    for file in (real_data / "faults/low_resolution").iterdir():
        failure = outcome_of(file, front_end).failure
        assert failure.startswith("wrong resolution")
        assert likely_ppi(failure, "500 ppi (assumed)") == 300
        assert outcome_of(file, front_end, ppi=300).quality > 90


@both
def test_700_ppi_with_no_header_gets_a_warning(real_data, front_end):
    folder = real_data / "faults/resolution"
    wrong = outcome_of(folder / "700_says_nothing.png", front_end)
    assert wrong.product is not None
    assert likely_ppi(wrong.notices[-1], "500 ppi (assumed)") == pytest.approx(700, abs=50)
    assert outcome_of(folder / "700_says_nothing.png", front_end, ppi=700).notices == ()
    assert "suggest" not in " ".join(outcome_of(folder / "500.png", front_end).notices)


@both
def test_a_wrong_header_and_a_tiny_scan_are_told_their_resolution(real_data, front_end):
    outcome = outcome_of(real_data / "formats/wrong_header/says_1000_is_500.jp2", front_end)
    assert likely_ppi(" ".join([outcome.failure, *outcome.notices]), "1000 ppi (header)") == 500
    whole = np.rint(255 * read_print(real_data / "faults/resolution/500.png").grey).astype(np.uint8)
    tiny = resized(whole[15:, 80:350], 0.32)
    assert likely_ppi(outcome_of(tiny, front_end).failure, "500 ppi (assumed)") in range(140, 181)


@pytest.mark.slow
@both
def test_two_thumbs_under_a_wrong_header_get_both_reasons(real_data, front_end):
    file = real_data / "formats/wrong_header/thumbs_says_255_is_500.wsq"
    failure = outcome_of(file, front_end).failure
    assert likely_ppi(failure, "255 ppi (header)") == 500 and "several fingers" in failure


@pytest.mark.slow
@both
def test_a_slap_in_a_plain_image_is_several_fingers_and_a_thumb_is_one(real_data, front_end):
    stored = prints_in((real_data / "formats/ansi_nist/type-4-slaps.an2").read_bytes())
    for label in ("left-slap", "right-slap", "plain-left-thumb"):
        image = replace(stored[label], position=1).decode().grey
        failure = outcome_of(image, front_end, ppi=500).failure
        assert failure.partition(":")[0] == ("several fingers" if "slap" in label else "")


@both
def test_no_row_of_minutiae_lies_on_a_sensors_window(real_data, front_end):
    for file in (real_data / "faults/sensor_window").iterdir():
        settings = fpvit.CanvasSettings(front_end=front_end)
        print_, minutiae = load_print(one_source(file, ""), settings)
        outside = np.argwhere(print_.grey == 1) @ [1j, 1]
        gaps_px = np.abs(minutiae.trusted().position[:, None] - outside).min(1)
        assert not print_.flaws and len(gaps_px) > 15
        assert (gaps_px < 8).sum() <= (0 if front_end == 1 else 1)


@pytest.mark.slow
def test_v1_tells_two_fingers_behind_one_window_apart(real_data):
    first, second = sorted((real_data / "faults/sensor_window").iterdir())
    assert fpvit.compare(first, second, "v1", rerank=True).match is False
