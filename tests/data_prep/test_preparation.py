import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

import fpvit
from fpvit.base.storage import exclusive
from fpvit.cli.main import main
from fpvit.data.dataset import UNFINISHED, Dataset, describe_shards
from fpvit.data.records import RecordForm
from fpvit.data_prep import preparation, shard_writer
from fpvit.data_prep.layouts import list_prints
from fpvit.front_ends.resolver import find_sources
from fpvit.front_ends.sources import make_canvases
from tests.support import FPVIT, SMALL_CANVAS, flags, impression, kill_when, save, touch


def test_tfds_reads_the_canvases_that_inference_makes(prints, shards):
    source = tfds.builder_from_directory(shards.path).as_data_source("train")
    assert len(source) == 48
    for index in (0, 31, 32, 47):
        record = source[index]
        np.testing.assert_equal(shards.read([index]), [record])
        name = record["name"].decode()
        assert (name, record["finger"].decode()) == (shards.labels[index].name, name[:6])
        (outcome,) = make_canvases(find_sources(prints / f"{name}.png"), SMALL_CANVAS)
        canvas = outcome.product
        assert record["map"].shape == (64, 64, 2)
        for key in ("image", "map", "mask", "ridge_field"):
            np.testing.assert_array_equal(record[key], getattr(canvas, key))
        np.testing.assert_array_equal(record["minutiae"], canvas.minutiae)
        np.testing.assert_allclose(record["pose"], canvas.pose, rtol=1e-6)


def test_preparing_and_reading_never_import_tensorflow(few, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import os; os._exit(3)")
    script = f"import fpvit; print(len(fpvit.prepare({str(few)!r}, 'out').read([0, 1])))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"2"


def test_bad_files_are_listed_and_the_rest_prepared(few, tmp_path):
    for index in range(32):  # A whole shard of them.
        (few / f"000000_{index:02d}.png").write_bytes(b"\x89PNG\r\n\x1a\n broken")
    save(np.full((200, 200), 255, np.uint8), few / "000002_3.png")
    (few / "Thumbs.db").touch()
    shards = fpvit.prepare(few, tmp_path / "out", canvas=SMALL_CANVAS)
    assert [record["name"] for record in shards.read([0, 3])] == [b"000001_1", b"000002_2"]
    source = tfds.builder_from_directory(shards.path).as_data_source("train")
    assert [source[index]["name"] for index in (0, len(source) - 1)] == [b"000001_1", b"000002_2"]
    assert {label.finger for label in shards.failed} == {"000000", "000002"}
    summary = " ".join(describe_shards(shards).split())
    for fact in ("prints 4", "fingers 2", "impressions 2 a finger", "500 ppi (header): 4"):
        assert fact in summary
    for fact in ("000002_3: the image is blank", "12 more", "Thumbs.db: not an image file"):
        assert fact in summary


def test_nothing_usable_is_an_error_and_a_repair_is_picked_up(grey, tmp_path):
    save(0 * grey, tmp_path / "in/1_1.png")
    with pytest.raises(fpvit.InputError, match="1_1: the image is blank"):
        fpvit.prepare(tmp_path / "in", tmp_path / "out")
    save(grey, tmp_path / "in/1_1.png")
    assert len(fpvit.prepare(tmp_path / "in", tmp_path / "out")) == 1


def test_the_users_own_minutiae(few, tmp_path):
    (few / "000001_1.xyt").write_text("180 200 45 90\n100 100 0 10\n170 220 0 50\n200 190 0 50\n")
    (few / "000001_2.xyt").write_text("")
    (few / "000002_1.xyt").write_text("1 2\n")
    options = fpvit.ListingOptions(minutiae=few, minutiae_format="xyt-m1")
    shards = fpvit.prepare(few, tmp_path / "out", options=options)
    (minutiae,) = (record["minutiae"] for record in shards.read([0]))
    np.testing.assert_allclose(minutiae[0] - minutiae[1], [40, 50, 1.5 * np.pi, 0, 0.8], atol=1e-4)
    empty, malformed, missing = shards.failed.values()
    assert "it has 0 minutiae" in empty
    assert "line 1" in malformed
    assert "no such file" in missing


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_shards(prints, shards, tmp_path, capsys):
    out, first = tmp_path / "out", "fpvit-train.array_record-00000-of-00002"
    line = ["prepare", prints, "--out", out, "--workers=1", *flags(vars(SMALL_CANVAS), "canvas")]
    kill_when((out / UNFINISHED / f"{first}.json").exists, *line)
    with pytest.raises(fpvit.InputError, match="is unfinished"):
        Dataset(out)
    written = (out / first).stat().st_mtime_ns
    assert main(list(map(str, line))) == 0
    assert "Resuming: 1 of 2" in capsys.readouterr().err
    assert next(out.glob("*-00000-of-*")).stat().st_mtime_ns == written
    assert Dataset(out).document == shards.document
    assert sorted(os.listdir(out)) == sorted(os.listdir(shards.path))


def test_a_stop_while_publishing_loses_nothing(few, tmp_path, stopped_in, monkeypatch):
    with stopped_in("write_document"):
        fpvit.prepare(few, tmp_path / "out")
    monkeypatch.setattr("fpvit.front_ends.sources.load_print", None)
    assert len(fpvit.prepare(few, tmp_path / "out").read(range(4))) == 4


def test_unfinished_shards_give_way_only_to_their_own_images(few, prints, tmp_path, stopped_in):
    def prepare(source):
        return fpvit.prepare(source, tmp_path / "out", canvas=SMALL_CANVAS, workers=1)

    save(np.full((200, 200), 255, np.uint8), tmp_path / "blank/1_1.png")
    with pytest.raises(fpvit.InputError, match="the image is blank"):
        prepare(tmp_path / "blank")  # This leaves nothing to lose.
    with stopped_in("write_document"):
        prepare(few)
    before = {file: file.read_bytes() for file in tmp_path.glob("out/**/*") if file.is_file()}
    with pytest.raises(fpvit.InputError, match=r"unfinished shards of \S*few\. Choose"):
        prepare(prints)
    assert all(file.read_bytes() == content for file, content in before.items())
    (few / "000001_1.png").unlink()
    with stopped_in("write_document"):
        prepare(few)
    assert len(prepare(few.rename(tmp_path / "moved"))) == 3


def test_a_denied_read_is_tried_again(few, tmp_path, monkeypatch):
    def deny(*_, **__):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr("PIL.Image.open", deny)
        with pytest.raises(fpvit.InputError, match="Permission denied"):
            fpvit.prepare(few, tmp_path / "out")
    assert len(fpvit.prepare(few, tmp_path / "out")) == 4


def test_a_full_disk_is_a_message(few, tmp_path):
    line = ["prlimit", "--fsize=20000", *FPVIT, "prepare", few, "--out", tmp_path / "out"]
    if not shutil.which("prlimit"):
        pytest.skip("needs prlimit")
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, "disk is full" in done.stderr) == (2, True), done.stderr
    assert len(fpvit.prepare(few, tmp_path / "out")) == 4


@pytest.mark.slow
def test_an_image_that_kills_its_worker_is_listed_and_the_rest_prepared(few, tmp_path):
    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    listing = list_prints(few, fpvit.ListingOptions())
    wanted = preparation._plan_listing(listing, tmp_path / "out", RecordForm(SMALL_CANVAS))
    (part,) = wanted.shards
    first = part.prints.entries[0]
    crashing = dataclasses.replace(first.source, minutiae_format=Fatal())
    part.prints.entries[0] = dataclasses.replace(first, source=crashing)
    shards = preparation.write_set(wanted, workers=2)
    assert (len(shards), list(shards.failed)) == (3, [first.label])
    assert "crashed" in shards.failed[first.label]


def test_a_file_name_that_is_not_utf8(few, tmp_path):
    (few / "000001_1.png").rename(few / os.fsdecode(b"Jos\xe9_1.png"))
    label = fpvit.prepare(few, tmp_path / "out").labels[-1]
    assert (label.name, label.finger) == ("Jos%E9_1", "Jos%E9")


def test_existing_files_are_never_overwritten(prints, shards, few, tmp_path):
    assert fpvit.prepare(prints, shards.path, canvas=SMALL_CANVAS).document == shards.document
    with pytest.raises(fpvit.InputError, match="other images, labels or settings"):
        fpvit.prepare(prints, shards.path)
    with pytest.raises(fpvit.InputError, match="Choose an empty folder"):
        fpvit.prepare(prints, few)
    with exclusive(tmp_path / "busy"), pytest.raises(fpvit.InputError, match="Another fpvit"):
        fpvit.prepare(few, tmp_path / "busy")


@pytest.mark.parametrize("damage", ["cut", "scrambled"])
def test_damaged_shards_are_named(damage, shards, tmp_path):
    file = next(shutil.copytree(shards.path, tmp_path / "copy").glob("*-00000-of-*"))
    content = file.read_bytes()
    file.write_bytes(content[:9000] + (b"" if damage == "cut" else content[9000:][::-1]))
    with pytest.raises(fpvit.InputError, match=r"cut short|is damaged"):
        Dataset(tmp_path / "copy").read(range(48))


def test_a_set_that_was_begun_with_front_end_1_goes_on_with_it(tmp_path, monkeypatch):
    prints, out = tmp_path / "prints", tmp_path / "out"
    save(impression(0).image, prints / "a/roll.png")
    earlier = fpvit.CanvasSettings(front_end=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shard_writer, "assemble", lambda *_: 1 / 0)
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
