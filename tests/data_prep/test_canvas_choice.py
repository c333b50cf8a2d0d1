"""`prepare` chooses the newest front end, and a window that suits the prints."""

from pathlib import Path

import pytest

import fpvit
from fpvit.data.records import Label
from fpvit.data_prep import preparation
from fpvit.data_prep.layouts import Entry, Listing, ListingOptions, canvas_for, list_prints
from fpvit.front_ends.sources import Source
from tests.support import impression, save, touch


@pytest.mark.parametrize(
    ("names", "window_px"),
    [
        (["00002302_U_500_roll_02.png", "00002302_K_500_plain_02.png"], 512),
        (["00002302_K_500_plain_02.png"], 448),
        (["ann/Rolled-1.png", "ann/flat.png"], 512),
        (["enroll/1.png", "carroll/1.png", "roller/1.png"], 448),
        (["ann/roll.png", *(f"bob/{index}.png" for index in range(20))], 448),
    ],
)
def test_names_tell_of_rolled_prints(tmp_path, names, window_px):
    listing = list_prints(touch(tmp_path / "set", *names), ListingOptions())
    assert canvas_for(listing, {}) == fpvit.CanvasSettings(window_px=window_px, front_end=2)
    assert canvas_for(listing, {"window_px": "300"}).window_px == 300


@pytest.mark.parametrize(
    ("parts", "window_px"), [(["right-thumb", "plain-right-thumb"], 512), (["right-thumb"], 448)]
)
def test_a_card_with_plain_prints_has_rolled_ones_in_the_other_positions(parts, window_px):
    entries = [Entry(Source(one, "a.an2", part=one), Label(one, "a", "a", "")) for one in parts]
    assert canvas_for(Listing("records", Path("cards"), entries), {}).window_px == window_px


def test_a_set_that_was_begun_with_front_end_1_goes_on_with_it(tmp_path, monkeypatch):
    prints, out = tmp_path / "prints", tmp_path / "out"
    save(impression(0).image, prints / "a/roll.png")
    earlier = fpvit.CanvasSettings(front_end=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(preparation, "assemble", lambda *_: 1 / 0)
        fpvit.prepare(prints, out, canvas=earlier)
    for _ in ("unfinished", "finished"):
        with pytest.raises(fpvit.InputError, match=r"Give --canvas\.front_end=1 to keep"):
            fpvit.prepare(prints, out, canvas=fpvit.CanvasSettings())
        assert fpvit.prepare(prints, out).settings == earlier


def test_unfinished_work_of_release_0_1_0_keeps_the_defaults_of_that_release(tmp_path):
    save(impression(0).image, tmp_path / "prints/a/roll.png")
    touch(tmp_path / "out", ".unfinished/00000.json")
    shards = fpvit.prepare(tmp_path / "prints", tmp_path / "out", canvas={"size_px": 32})
    assert shards.settings == fpvit.CanvasSettings(size_px=32, window_px=448, front_end=1)
