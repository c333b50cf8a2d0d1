"""Commands on gs:// paths give what they give on disk."""

import json
import shutil
import threading
from unittest.mock import MagicMock

import numpy as np
import pytest
from etils import epath
from fake_buckets import FakeBuckets, on_disk

import fpvit
from fpvit.base.storage import any_path
from fpvit.cli.main import main
from fpvit.data import records, staging
from fpvit.data.dataset import Dataset
from fpvit.inference import checkpoints
from tests.support import SMALL_RUN, flags, logged
from tests.training.test_reproduce import MINIMAL


@pytest.fixture
def cloud(bucket, prints, shards, run, tmp_path, monkeypatch):
    """Orbax and ArrayRecord have clients of their own, so they are sent to the fake's folder."""
    handed = set()

    def redirected(path):
        if not str(path).startswith("gs:"):
            return path
        handed.add(str(path))
        return on_disk(path)

    for_orbax, for_array_record = checkpoints.for_orbax, records.for_array_record
    monkeypatch.setattr(checkpoints, "for_orbax", lambda path: for_orbax(redirected(path)))
    monkeypatch.setattr(
        records,
        "for_array_record",
        lambda path, name: for_array_record(redirected(path), name),
    )
    for name, folder in {"prints": prints, "shards": shards.path, "run": run}.items():
        shutil.copytree(folder, on_disk(f"{bucket}/{name}"))
    (empty := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(empty)

    def command(line, *more):
        assert main([*line.format(b=bucket, tmp=tmp_path).split(), *more]) == 0

    command.handed = handed
    yield command
    assert not any(empty.iterdir()), "a URL was taken for a local path"


def test_orbax_and_array_record_are_given_the_url(bucket):
    assert records.for_array_record(any_path(f"{bucket}/a b"), "c") == f"{bucket}/a b/c"
    assert checkpoints.for_orbax(any_path(f"{bucket}/a b")) == epath.Path(f"{bucket}/a b")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["", "--no-stage"])
def test_train_and_resume(stage, cloud, bucket, run, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_scratch_folders", lambda: [tmp_path])
    line = f"train --config tiny --data {{b}}/shards --workdir {{b}}/new {stage}"
    new = on_disk(f"{bucket}/new")
    cloud(line, "--dry-run", *flags(SMALL_RUN))
    assert not any(file.is_file() for file in new.rglob("*"))
    cloud.handed.clear()
    cloud(line, *flags(SMALL_RUN))
    folders = {url.rstrip("0123456789").rstrip("/") for url in cloud.handed if "/new/" in url}
    assert folders == {f"{bucket}/new/checkpoints"}
    assert {url for url in cloud.handed if "/new/" not in url} == {
        *[f"{bucket}/shards"] * (stage == "--no-stage")
    }
    assert not list(tmp_path.rglob("*array_record*"))
    shutil.rmtree(new / "checkpoints/6")
    cloud(line, *flags(SMALL_RUN))
    assert "Resuming after step 3" in capsys.readouterr().err
    assert logged(new) == logged(run)
    assert any((new / "tensorboard").iterdir())
    assert (new / "model/model.json").read_text() == (run / "model/model.json").read_text()


def test_only_whole_steps_count_and_a_failed_request_is_no_answer(cloud, bucket, monkeypatch):
    """The run was copied from a disk, so it has none of Orbax's commit files."""
    folder = any_path(f"{bucket}/run/checkpoints")
    (folder / "9/_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    (folder / "12/default/part").write_text("")
    assert checkpoints.Checkpoints.latest_in(folder) == 6

    def fail(*_, **__):
        raise OSError("502")

    monkeypatch.setattr(FakeBuckets, "info", fail)
    for ask in (checkpoints.Checkpoints(folder, 1).tidy, folder.is_dir, folder.exists):
        with pytest.raises(OSError, match="502"):
            ask()
    assert {item.name for item in on_disk(folder).iterdir()} == {"3", "6", "9", "12"}


def test_ctrl_c_ends_the_wait_for_a_bucket(cloud, bucket, monkeypatch):
    remote, sleepers = Dataset(f"{bucket}/shards"), []
    remote.files._record = MagicMock(side_effect=RuntimeError("503"))

    def sleep(seconds):
        sleepers.append(threading.current_thread())
        raise KeyboardInterrupt

    monkeypatch.setattr(records, "time", MagicMock(sleep=sleep))
    with pytest.raises(KeyboardInterrupt):
        remote.read(range(8))
    assert sleepers == [threading.current_thread()]


def test_a_read_that_fails_is_tried_again(cloud, bucket, monkeypatch):
    monkeypatch.setattr(records, "_PAUSES_S", (0, 0))
    remote = Dataset(f"{bucket}/shards")
    raw = remote.files._record(5)
    answers = [RuntimeError("503")] * 2 + [raw] + [RuntimeError("503")] * 3
    remote.files._record = MagicMock(side_effect=answers)
    assert remote.read([5])[0]["name"].decode() == remote.labels[5].name
    with pytest.raises(fpvit.InputError, match="out of reach"):
        remote.read([5])


@pytest.mark.slow
def test_evaluate_embed_and_export(cloud, bucket, prints, shards, run, tmp_path):
    cloud("evaluate {b}/shards --model {b}/run --out {b}/report --save-matrix")
    expected = fpvit.evaluate(shards.path, models=run, out=tmp_path / "report", save_matrix=True)
    report = on_disk(f"{bucket}/report")
    assert json.loads((report / "metrics.json").read_text())["systems"] == expected["systems"]
    assert {file.name for file in report.rglob("*")} == {
        file.name for file in (tmp_path / "report").rglob("*") if file.name != ".lock"
    }

    cloud("export --model {b}/run/checkpoints/6 --format bundle --out {b}/last")
    cloud("export --model {b}/run --format stablehlo --no-pixels --out {b}/graph")
    cloud("embed {b}/prints/000001_1.png --model {b}/last --out {b}/one.npz")
    last = fpvit.export(tmp_path / "last", run / "checkpoints/6", format="bundle")
    expected = fpvit.embed(prints / "000001_1.png", last).embeddings
    np.testing.assert_array_equal(np.load(on_disk(f"{bucket}/one.npz"))["embeddings"], expected)
    assert any(on_disk(bucket).glob("graph*"))


def test_the_other_commands(cloud, bucket, capsys):
    cloud("fuse --model {b}/run --model {b}/run/model --out {b}/fused")
    cloud("calibrate {b}/shards --model {b}/run --out {b}/calibrated")
    cloud("explain {b}/prints/000001_1.png --model {b}/run --out {b}/pictures")
    assert any(on_disk(f"{bucket}/pictures").rglob("*.png"))
    for name in ("shards", "run", "fused", "calibrated"):
        cloud(f"info {{b}}/{name}")
        assert "window_px=256 size_px=64" in capsys.readouterr().out
    cloud(
        "compare {b}/prints/000001_1.png {b}/prints/000001_1.png --model {b}/calibrated --json",
        "--no-rerank",
    )
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_reproduce(cloud, bucket, capsys):
    line = "reproduce --config small --finetune {b}/shards --workdir {b}/all"
    sizes = {"synthetic.fingers": 16, "synthetic.impressions": 2, "report.fars": "0.1"}
    settings = flags(MINIMAL | sizes)
    for _ in range(2):
        cloud(line, "--models", "vit", "--folds", "0", *settings)
    assert capsys.readouterr().err.count("Training ") == 2, "the second call trains nothing"
    assert json.loads(on_disk(f"{bucket}/all/results/results.json").read_text())["format_version"]
    assert on_disk(f"{bucket}/all/results/report.html").exists()


def test_a_gallery_tells_images_in_a_bucket_apart(cloud, bucket, prints, tmp_path, capsys):
    line = ["enroll", f"{tmp_path}/people.db", f"{bucket}/prints/000001_1.png"]
    line += ["--model", f"{bucket}/run"]
    assert main(line) == main(line) == 0
    shutil.copy(prints / "000002_1.png", on_disk(f"{bucket}/prints/000001_1.png"))
    assert main(line) == 2
    assert "is taken by another image" in capsys.readouterr().err
