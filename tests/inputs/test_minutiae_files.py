import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.front_ends.sources import Source, load_print
from fpvit.prints.minutiae_files import read_minutiae
from tests.support import impression, paired, save


@pytest.mark.parametrize("name", ["xyt", "xyt-m1", "iso"])
def test_files_are_in_the_pixels_of_their_image(name, tmp_path):
    made = impression(2)
    large = Image.fromarray(made.image).resize((736, 624), Image.Resampling.LANCZOS)
    save(large, tmp_path / "in/hand/thumb.png", dpi=(1000, 750))
    written = fpvit.write_minutiae(tmp_path / "in", tmp_path / "out", format=name)
    found = read_minutiae(written["hand/thumb"], name, large.size)
    assert len(paired(found, made.minutiae.scaled(2, 1.5))[0]) > 0.8 * len(found) > 20


@pytest.mark.parametrize(("model", "front_end"), [("v1", 1), ("v2", 2), (None, 2)])
def test_the_minutiae_are_those_of_the_models_front_end(model, front_end, grey, tmp_path):
    (file,) = fpvit.write_minutiae(grey, tmp_path, model=model, ppi=500).values()
    settings = fpvit.CanvasSettings(front_end=front_end)
    wanted = load_print(Source("", "", 500, image=grey), settings)[1].trusted()
    found = read_minutiae(file, "xyt", grey.shape[::-1])
    np.testing.assert_allclose(found.position, wanted.position, atol=0.71)


def test_the_users_own_minutiae_are_drawn_and_converted(grey, tmp_path):
    save(grey, tmp_path / "in/a.png")
    (tmp_path / "in/a.XYT").write_text("100 150 0 80\n")
    own = {"minutiae": tmp_path / "in", "minutiae_format": "xyt-m1"}
    fpvit.write_minutiae(tmp_path / "in", tmp_path / "out", overlay=True, **own)
    assert (tmp_path / "out/a.xyt").read_text() == f"100 {grey.shape[0] - 150} 180 80\n"
    purple = (np.asarray(Image.open(tmp_path / "out/a.overlay.png")) == (196, 0, 196)).all(-1)
    rows, columns = np.nonzero(purple)
    assert (rows.mean() / 2, columns.max() / 2) == pytest.approx((150, 113), abs=1.5)
    with pytest.raises(fpvit.InputError, match="could overwrite"):
        fpvit.write_minutiae(tmp_path / "in", tmp_path / "in", **own)
    (tmp_path / "in/a.XYT").rename(tmp_path / "in/a.xyt")
    with pytest.raises(fpvit.InputError, match="holds other minutiae"):
        fpvit.write_minutiae(tmp_path / "in", tmp_path / "in")
    assert (tmp_path / "in/a.xyt").read_text() == "100 150 0 80\n"


def test_an_assumed_resolution_is_mentioned_once(grey, tmp_path, caplog):
    for index in range(5):
        save(grey, tmp_path / f"{index}.tif")
    fpvit.write_minutiae(tmp_path, tmp_path / "out")
    assert caplog.text.count("500 ppi is assumed") == 1
    assert "0, 1, 2 and 2 more" in caplog.text
