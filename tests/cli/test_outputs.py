"""Commands write in any folder, for their owner alone, and replace only what they made."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.cli.parser import WORK_COMMANDS
from fpvit.inference import embedder
from tests.support import PLAIN_RUN, SMALL_CANVAS, flags, run_command

IMAGES = sorted((Path(__file__).parents[1] / "released/data/prints").glob("*.png"))
ODD = "a [1] *?%s %41 {0} #&'é指紋"
# Each of these commands is given a folder of prints, and writes the file beside it.
WRITERS = {
    "template --out out": "out/1.fpt",
    "minutiae --out out": "out/1.xyt",
    "minutiae --overlay --out out": "out/1.overlay.png",
    "embed --out out/x.npz": "out/x.npz",
    "score --out out/x.csv": "out/x.csv",
}


@pytest.fixture(autouse=True)
def two_people(tmp_path, monkeypatch):
    """Ann and Bob each have a 1.png and a 2.png, and the umask hides nothing."""
    monkeypatch.chdir(tmp_path)
    for name, images in {"ann": IMAGES[:2], "bob": IMAGES[2:4]}.items():
        Path(name).mkdir()
        for number, image in enumerate(images, start=1):
            shutil.copy(image, f"{name}/{number}.png")
    Path("out").mkdir()
    before = os.umask(0)
    yield
    os.umask(before)


def status_of(line, *more):
    return run_command(*line.split(), *more)[0]


def written(line, prints):
    return status_of(line, prints, "--model", "v2", "--workers", 1)


def mode_of(file):
    return stat.S_IMODE(Path(file).stat().st_mode)


@pytest.mark.parametrize(("line", "name"), WRITERS.items())
def test_only_what_was_made_from_the_same_input_is_replaced(line, name, capsys):
    (file := Path(name)).write_text("mine")
    assert written(line, "ann") == 2 and file.read_text() == "mine"
    file.unlink()
    assert written(line, "ann") == 0 and mode_of(file) == 0o600
    file.chmod(0o640)
    anns = file.read_bytes()
    assert written(line, "bob") == 2 and file.read_bytes() == anns
    assert capsys.readouterr().err.count("did not make it from the same input") == 2
    shutil.copy(IMAGES[4], "ann/0.png")
    assert written(line, Path("ann").rename("moved")) == 0 and mode_of(file) == 0o640
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(("line", "name"), WRITERS.items())
def test_a_file_that_appears_during_a_command_stays(line, name, monkeypatch):
    def sync(descriptor):
        Path(name).write_text("theirs")

    monkeypatch.setattr(os, "fsync", sync)  # This is the last step before a file gets its name.
    assert written(line, "ann") == 2 and Path(name).read_text() == "theirs"


@pytest.mark.parametrize("line", ["embed --out x.npz", "score --out x.csv"])
def test_a_file_of_other_prints_is_refused_before_the_work(line, monkeypatch):
    Path(line.split()[-1]).touch()  # mktemp leaves such a file.
    assert written(line, "ann") == 0
    Path("ann/2.png").rename("ann/3.png")
    monkeypatch.setattr(embedder, "extract", None)
    assert written(line, "ann") == 2


def test_vectors_of_another_model_are_refused_before_the_work(monkeypatch):
    assert written("embed --out x.npz", "ann") == 0
    saved = dict(np.load("x.npz"))
    np.savez("x.npz", **{name: saved[name] for name in saved.keys() - {"model"}})
    assert written("embed --out x.npz", "ann") == 0
    np.savez("x.npz", **saved | {"model": "v1"})
    monkeypatch.setattr(embedder, "extract", None)
    assert written("embed --out x.npz", "ann") == 2


def test_a_template_that_another_machine_rounded_is_replaced():
    loaded = fpvit.load("v2", workers=1)
    rounded = loaded.template("ann/1.png")
    rounded.embedding[:] += np.random.default_rng(0).normal(0, 1e-4, loaded.width)
    del vars(rounded)["_content"]
    rounded.save("out/1.fpt")
    assert written("template --out out", "ann") == 0
    assert Path("out/1.fpt").read_bytes() == bytes(loaded.template("ann/1.png")) != bytes(rounded)


def test_a_salvaged_gallery_replaces_no_file_that_appears(monkeypatch):
    assert written("enroll g.db", "ann") == 0
    monkeypatch.setattr(os, "fsync", lambda _: Path("new.db").write_text("theirs"))
    assert status_of("check g.db --save-to new.db") == 2 and Path("new.db").read_text() == "theirs"


def scores_of(prints):
    """Writes a score file for Ann's or Bob's folder, which gets two prints of a second finger."""
    folder = Path(prints)
    for name, image in {"1_1": "1.png", "1_2": "2.png"}.items():
        (folder / image).rename(folder / f"{name}.png")
    for name, image in {"2_1": IMAGES[4], "2_2": IMAGES[5]}.items():
        shutil.copy(image, folder / f"{name}.png")
    assert written(f"score --out {prints}.csv", prints) == 0
    return f"{prints}.csv"


@pytest.mark.parametrize("with_prints", [True, False])
def test_a_report_replaces_only_one_of_the_same_input(with_prints, undrawn):
    ann, bob = (
        f"evaluate {name if with_prints else ''} --scores {scores_of(name)}"
        for name in ("ann", "bob")
    )
    (mine := Path("out/suspects.csv")).write_text("mine")
    assert status_of(f"{ann} --out out") == 2 and mine.read_text() == "mine"
    mine.rename("out/notes.txt")
    assert status_of(f"{ann} --out out") == status_of(f"{ann} --seed 1 --out out") == 0
    before = Path("out/metrics.json").read_bytes()
    assert status_of(f"{bob} --out out") == 2 and Path("out/metrics.json").read_bytes() == before
    Path("ann").rename("moved"), Path("ann.csv").rename("moved.csv")
    assert status_of(f"{ann.replace('ann', 'moved')} --out out") == 0
    if with_prints:
        for line in ("evaluate --scores moved.csv", "evaluate moved --scores moved.csv"):
            assert status_of(f"{line} --out out") == 0
        return
    assert status_of(f"{bob} --out bobs") == status_of("tabulate out --out table") == 0
    assert status_of("tabulate bobs --out table") == status_of(f"{bob} --out table") == 2
    assert status_of("tabulate out bobs --out table") == status_of("tabulate bobs --out table") == 0


def test_shards_are_written_and_read_in_a_folder_whose_name_is_no_utf8():
    from fpvit.data.records import _open
    from fpvit.data_prep.shard_writer import record_writer

    with record_writer(file := Path(os.fsdecode(b"caf\xe9"))) as writer:
        writer.write(b"record")
    assert _open(str(file)).read_all() == [b"record"]


def test_a_model_takes_the_place_of_no_other_weights(run):
    from fpvit.inference.model import load_model, new_bundle, save_model

    (mine := Path("out/weights-best.safetensors")).write_text("mine")
    assert status_of("fuse --model v1 --model v2 --out out") == 2 and mine.read_text() == "mine"
    model, folder = load_model(run), Path("new")
    with pytest.raises(fpvit.InputError, match="holds a model already"), new_bundle(folder):
        shutil.copytree(run / "model", folder, dirs_exist_ok=True)
        save_model(model, folder, is_new=True)


def test_a_trained_model_is_private(run):
    from fpvit.inference.model import load_model, save_model

    save_model(load_model(run), Path("out"))
    assert set(map(mode_of, Path("out").iterdir())) == {0o600}


@pytest.mark.parametrize("format", ["bundle", "stablehlo"])
def test_only_a_packaged_model_is_exported_for_all_to_read(format, run, monkeypatch):
    from fpvit.inference import export

    def files(model, request, out):
        return {out / "model.json" if format == "bundle" else out: b"weights"}

    monkeypatch.setattr(export, "_checked_files", files)
    for name, model, mode in (("ours", "v2", 0o666), ("yours", run, 0o600)):
        out = fpvit.export(name, model, format=format)
        assert mode_of(out / "model.json" if out.is_dir() else out) == mode


def test_a_workbook_is_named_where_a_table_is_wanted(capsys):
    shutil.move(shutil.make_archive("scores", "zip", "ann"), "scores.xlsx")
    assert status_of("evaluate --scores scores.xlsx --out out") == 2
    assert "is a workbook" in capsys.readouterr().err


@pytest.fixture
def brief(monkeypatch):
    """Cuts down the commands that have no flags for their size."""
    from fpvit.training import adapt, recipe

    def few(make):
        return lambda out, **given: make(out, **given | {"fingers": 8, "impressions": 2})

    monkeypatch.setattr(adapt, "LEAST", adapt.Amount(48, 16, 8))
    monkeypatch.setattr(adapt, "LEAST_IN_A_PART", adapt.Amount(24, 8, 4))
    monkeypatch.setattr(recipe, "_QUICKSTART_PRESET", "tiny")
    monkeypatch.setattr(recipe, "_QUICKSTART_RUN", PLAIN_RUN)
    monkeypatch.setattr(recipe, "synthesize", few(recipe.synthesize))
    monkeypatch.setattr(recipe, "synthesize_shards", few(recipe.synthesize_shards))


@pytest.mark.slow
def test_every_command_stores_privately_in_a_folder_with_an_odd_name(tmp_path, brief, undrawn):
    from tests.stored.test_d061068 import DATA, REPRODUCTION
    from tests.training.test_adapt import BRIEF
    from tests.training.test_recipe import SMALL

    (home := tmp_path / "home" / ODD).mkdir(parents=True)
    (decoy := home.with_name(ODD.replace("[1]", "1"))).mkdir()  # A pattern would find this one.
    # A finished reproduction is measured again, and trains nothing.
    shutil.copytree(DATA / "reproduction", home / f"{ODD}paper")
    old = set(home.rglob("*"))
    sizes = {"window_px": SMALL_CANVAS.window_px, "size_px": SMALL_CANVAS.size_px}
    canvas = " ".join(flags(sizes, "canvas"))
    run, tuning, recipe, paper = (
        " ".join(flags(one)) for one in (PLAIN_RUN, BRIEF, SMALL, REPRODUCTION)
    )
    train = f"train --config tiny {run} --data @shards --stage @stage"
    lines = f"""
        synthesize --fingers 16 --impressions 3 --seed 7 --truth --workers 1 --out @prints
        synthesize --shards --fingers 2 --impressions 3 {canvas} --workers 1 --out @synthetic
        synthesize --shards --fingers 16 --impressions 3 {canvas} --workers 1 --out @synthetic
        prepare @prints {canvas} --workers 1 --out @shards
        {train} --workdir @run
        {train} --workdir @run
        {train} --workdir @run --show-batch
        {train} --sweep seed=0 --workdir @sweep
        adapt @synthetic --model @run {tuning} --out @adapted
        recipe --config v2 {recipe} --workers 1 --workdir @recipe
        reproduce --config small {paper} --models vit --folds 0 --finetune SHARDS --workdir @paper
        quickstart --workers 1 --out @demo
        export --model @run/checkpoints/3 --format bundle --out @early
        export --model @run --format stablehlo --out @graph.stablehlo
        calibrate @shards --model @run --out @calibrated
        fuse --model @run --model @early --out @fused
        evaluate @shards --model @run --save-matrix --out @report
        tabulate @report @sweep --out @table
        explore @shards --model @run --out @page.html
        explain @prints/000001_1.png --model @run --out @explained
        template @prints/000001_1.png @prints/000002_1.png --model v2 --out @templates
        minutiae @prints/000001_1.png --overlay --out @minutiae
        embed @templates --model v2 --out @vectors.npz
        score @templates --out @scores.csv
        enroll @people.db @templates
        reenroll @people.db @prints/000001_1.png --model v2 --allow-missing --out @moved/new.db
        remove @people.db 000002_1
        check @people.db --save-to @saved.db
    """.strip().splitlines()
    only_read = {"compare", "quality", "info", "search", "verify", "duplicates"}
    assert {line.split()[0] for line in lines} == {one.name for one in WORK_COMMANDS} - only_read
    for line in lines:
        # The first name below the folder is odd too.
        words = [word.replace("@", f"{home}/{ODD}") for word in line.split()]
        status, _ = run_command(*(DATA / "shards" if one == "SHARDS" else one for one in words))
        assert status == 0, line

    assert fpvit.check(home)
    assert set(home.parent.iterdir()) == {home, decoy} and not any(decoy.iterdir())
    for file in filter(Path.is_file, set(home.rglob("*")) - old):
        folders = file.parents[: -len(home.parts)]
        is_open = mode_of(file) & 0o004 and all(mode_of(one) & 0o001 for one in folders)
        assert "tensorboard" in file.parts or not is_open, file
