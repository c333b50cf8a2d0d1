"""Tests `synthesize --shards`, from the records to the runs that train on them."""

import json
import os
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow_datasets as tfds
from fake_buckets import on_disk

import fpvit
from fpvit.base import plugins
from fpvit.cli.main import main
from fpvit.data import records
from fpvit.data.augmentation import AugmentationConfig, augment
from fpvit.data.batches import Batches
from fpvit.data.dataset import UNFINISHED, Dataset, Mixture
from fpvit.data.synthesis import generator
from fpvit.data.synthesis.generator import Generator
from fpvit.data_prep import costs, preparation, shard_writer
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.inference import trained_on
from fpvit.inference.model import load_model
from fpvit.networks.losses import LOSSES
from fpvit.prints.scans import UnusableImage
from tests import processes
from tests.support import PLAIN_RUN, SMALL_CANVAS, flags, logged

SETTINGS = {"seed": 21, "wear": 0.2, "varied": False, "canvas": SMALL_CANVAS, "places": True}
LINE = ["synthesize", "--shards", "--seed=21", "--wear=0.2", "--no-varied", "--places"]
LINE += ["--workers=1", *flags(vars(SMALL_CANVAS), "canvas")]


def synthesize(out, fingers, **changes):
    return fpvit.synthesize_shards(out, fingers=fingers, **{"workers": 1} | SETTINGS | changes)


def assert_same(shards, expected):
    assert (shards.identity, shards.labels) == (expected.identity, expected.labels)
    every = range(len(expected))
    np.testing.assert_equal(shards.read(every), expected.read(every))


def stamps(folder):
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.array_record*")}


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten fingers, in a whole shard and a part of one."""
    return synthesize(tmp_path_factory.mktemp("ten"), 10)


@pytest.fixture(scope="module")
def nine(tmp_path_factory):
    return synthesize(tmp_path_factory.mktemp("nine"), 9)


def test_the_records_are_those_of_the_images_and_tfds_reads_them(ten, tmp_path):
    images = fpvit.synthesize(
        tmp_path / "images", fingers=2, impressions=2, seed=21, wear=0.2, look_alikes=True
    )
    prepared = fpvit.prepare(images, tmp_path / "prepared", canvas=SMALL_CANVAS)
    source = tfds.builder_from_directory(ten.path).as_data_source("train")
    assert len(source) == 20 and not list(ten.path.rglob("*.png"))
    np.testing.assert_equal([source[index] for index in (0, 19)], ten.read([0, 19]))
    without_places = [{k: v for k, v in one.items() if k != "places"} for one in ten.read(range(4))]
    np.testing.assert_equal(without_places, prepared.read(range(4)))
    assert fpvit.check(ten.path)


def test_the_defaults_are_those_of_the_recommended_recipe(tmp_path, capsys):
    assert main(["synthesize", "--shards", "--fingers=1", f"--out={tmp_path}"]) == 0
    assert "wear=0.8 varied=True look_alikes=True impressions=2" in capsys.readouterr().out
    assert Dataset(tmp_path).read([1])[0]["map"].shape == (224, 224, 2)
    assert Dataset(tmp_path).settings.front_end == 2


def test_an_extension_appends_and_gives_the_set_that_one_command_would(nine, ten, tmp_path):
    out = shutil.copytree(nine.path, tmp_path / "out")
    reading, before = Dataset(out), stamps(out)
    assert len(reading.labels) == 18  # Its record files are first opened after the extension.
    extended = synthesize(out, 10)
    assert_same(extended, ten)
    assert before.items() < stamps(out).items()
    assert len(tfds.builder_from_directory(out).as_data_source("train")) == 20
    for key in ("quality", "mean_minutiae", "subjects", "notices"):
        assert extended.document[key] == ten.document[key]
    assert_same(reading, nine)
    assert sum(reading.files.lengths.values()) == 18
    assert_same(extended.as_it_was(nine.identity), nine)


@pytest.mark.parametrize("step", ["sha256_of", "write_document"])
def test_a_stopped_extension_in_a_bucket_goes_on(step, nine, ten, bucket, stopped_in, monkeypatch):
    shutil.copytree(nine.path, on_disk(out := f"{bucket}/out"))
    with stopped_in(step):
        synthesize(out, 10)
    if step == "sha256_of":
        assert_same(Dataset(on_disk(synthesize(out, 9).path)), nine)
    else:
        with pytest.raises(fpvit.InputError, match="is being extended"):
            Dataset(out)
    monkeypatch.setattr(Generator, "each_print", None)
    assert_same(Dataset(on_disk(synthesize(out, 10).path)), ten)


def test_a_full_disk_loses_only_the_unfinished_shard(ten, tmp_path, monkeypatch):
    def first_only(part, made):
        if not part.name.endswith("-00000"):
            raise OSError(28, "No space left on device")
        real(part, made)

    real = shard_writer.write_shard
    with monkeypatch.context() as patch:
        patch.setattr(shard_writer, "write_shard", first_only)
        assert main([*LINE, "--fingers=30", f"--out={tmp_path}"]) == 2
    with pytest.raises(fpvit.InputError, match="is unfinished"):
        Dataset(tmp_path)
    with pytest.raises(fpvit.InputError, match="another synthetic set, with seed=21"):
        synthesize(tmp_path, 30, seed=22)
    before = stamps(tmp_path)
    assert_same(synthesize(tmp_path, 10), ten)
    assert before and before.items() < stamps(tmp_path).items()
    assert not (tmp_path / UNFINISHED).exists()


@pytest.mark.parametrize(
    ("fingers", "change", "message"),
    [
        (9, {}, "fingers=10"),
        (11, {"wear": 0.3}, "wear=0.2"),
        (10, {"impressions": 3}, "impressions=2"),
        (11, {"places": False}, "places=True"),
        (11, {"canvas": {"size_px": 64}}, "canvas.window_px=256"),
        (10**9, {}, "at most 50,000,000 prints"),
    ],
)
def test_a_set_is_never_mixed_with_another(fingers, change, message, ten):
    with pytest.raises(fpvit.InputError, match=message):
        synthesize(ten.path, fingers, **change)


def test_shards_of_images_and_of_the_generator_keep_apart(ten, prints, shards):
    with pytest.raises(fpvit.InputError, match="holds shards of image files"):
        synthesize(shards.path, 100)
    with pytest.raises(fpvit.InputError, match="holds shards of other images"):
        fpvit.prepare(prints, ten.path, canvas=SMALL_CANVAS)


def test_no_other_generator_extends_a_set(ten, tmp_path, monkeypatch):
    old = {"format": "fpvit synthetic set", "format_version": 1, "generator": 3, "seed": 0}
    old |= {"wear": 0.0, "fingers": 1, "impressions": 1}
    (tmp_path / "synthesis.json").write_text(json.dumps(old))
    (tmp_path / "000001_1_1.png").touch()
    fpvit.synthesize(tmp_path, fingers=1, impressions=1, look_alikes=True)
    with pytest.raises(fpvit.InputError, match=r"generator=1.*cannot add"):
        fpvit.synthesize(tmp_path, fingers=2, impressions=1, look_alikes=True)
    assert json.loads((tmp_path / "synthesis.json").read_text()) == old
    monkeypatch.setattr(generator, "VERSION", generator.VERSION + 1)
    assert synthesize(ten.path, 10).document == ten.document
    with pytest.raises(fpvit.InputError, match="cannot add"):
        synthesize(ten.path, 11)


def test_a_refused_print_is_replaced_until_the_finger_runs_out_of_tries(tmp_path, monkeypatch):
    def refusing(make, source, settings):
        if source.name == "000001_1_1" or source.name.startswith("000001_2"):
            return shard_writer.Outcome(source.name, failure="too faint")
        return real(make, source, settings)

    real = shard_writer.process
    monkeypatch.setattr(shard_writer, "process", refusing)
    shards = synthesize(tmp_path, 2)
    assert [label.name for label in shards.labels] == ["000001_1_2", "000001_1_3"]
    assert [label.name for label in shards.failed] == ["000001_2_1", "000001_2_2"]


def test_settings_that_refuse_every_print_end_the_command_early(tmp_path, monkeypatch):
    def refuse(*_):
        raise UnusableImage("it is hopeless")

    made = Generator().prints(1, 1)
    monkeypatch.setattr(Generator, "each_print", lambda _, finger, count: made * count)
    monkeypatch.setattr("fpvit.front_ends.sources.load_print", refuse)
    with pytest.raises(fpvit.InputError, match="with these settings: it is hopeless"):
        synthesize(tmp_path, 100_000)


@pytest.mark.parametrize(("fingers", "impressions"), [(1, 1), (5000, 2), (10**6, 2), (40, 1000)])
def test_shards_cover_the_fingers_and_keep_many_cores_busy(fingers, impressions, tmp_path):
    parts = preparation.plan_synthesis(tmp_path, fingers, impressions=impressions).shards
    assert [n for part in parts for n in part.prints.numbers] == list(range(1, fingers + 1))
    largest = max(len(part.prints) for part in parts)
    assert largest <= min(1024, max(16, impressions, fingers * impressions / 60))


def closest(places, others):
    """Pairs each row of `places` with a row of `others` that is within 4 px, if there is one."""
    gaps = np.nan_to_num(np.linalg.norm(places[:, None] - others, axis=-1), nan=np.inf)
    rows = np.flatnonzero(gaps.min(1) < 4)
    return rows, gaps.argmin(1)[rows]


def test_minutiae_of_mates_with_the_same_place_are_the_same_after_augmentation(ten):
    changes = {"rotation_deg": 20, "shift_px": 10, "drop_minutiae": 0.2, "reshape_fingers": 0.1}
    config = AugmentationConfig(**changes, mirrored_every=2)
    stored = Batches(ten, np.arange(20), 20, 0, config.needs(["places"]), True, 32).at(0)
    moved = jax.jit(lambda batch: augment(jax.random.key(0), batch, config, SMALL_CANVAS))(stored)
    batch, errors_px, turns, counts = jax.tree.map(np.asarray, moved), [], [], []
    assert np.isnan(batch["places"][~batch["present"]]).all() and (batch["finger"] < 0).any()
    for row in range(0, 20, 2):
        pairs = closest(batch["places"][row], batch["places"][row + 1])
        ours, theirs = (batch["minutiae"][row + side, pairs[side]] for side in (0, 1))
        counts.append(len(ours))
        if len(ours) < 5:
            continue
        # If they are the same minutiae, one rigid motion nearly takes each onto its partner.
        a, b = ((one[:, 0] + 1j * one[:, 1]) / SMALL_CANVAS.scale for one in (ours, theirs))
        turn = np.angle(np.vdot(a - a.mean(), b - b.mean()))
        errors_px += [*abs((a - a.mean()) * np.exp(1j * turn) - (b - b.mean()))]
        turns += [*np.cos(theirs[:, 2] - ours[:, 2] - turn)]
    assert np.median(counts) >= 8
    assert np.percentile(errors_px, 90) < 15 and np.percentile(turns, 10) > np.cos(np.radians(25))


def test_real_prints_in_a_mixture_have_no_places(ten, shards):
    parts, data = ("minutiae", "places"), Mixture([ten, shards])
    batch = Batches(data, np.arange(40), 8, 0, parts).at(0)
    assert np.isfinite(batch["places"]).any((1, 2)).tolist() == [True] * 4 + [False] * 4
    data.require_parts(parts)
    with pytest.raises(fpvit.InputError, match="--places"):
        Mixture([shards]).require_parts(parts)


def test_a_network_that_needs_pictures_refuses_shards_without_them(ten, run, tmp_path):
    bare = synthesize(tmp_path / "bare", 4, pictures=False)
    kept = {k: v for k, v in ten.read([3])[0].items() if k not in ("image", "map")}
    np.testing.assert_equal(tfds.builder_from_directory(bare.path).as_data_source("train")[3], kept)
    with pytest.raises(fpvit.InputError, match=r"needs the image and the map.*--no-pictures"):
        fpvit.train("vit_concat", bare.path, tmp_path / "run", overrides={"model.depth": 1})
    with pytest.raises(fpvit.InputError, match="--no-pictures"):
        fpvit.evaluate(bare.path, models=run, out=tmp_path / "report")
    assert not (tmp_path / "run/run.json").exists()


def test_a_network_that_reads_no_picture_decodes_none_and_needs_none(tmp_path, monkeypatch):
    def noting(*arguments):
        decoded.update(record := real(*arguments))
        return record

    real, decoded, model, embeddings = records.decode, {}, load_model("v2"), []
    monkeypatch.setattr(records, "decode", noting)
    for pictures in (True, False):
        out = synthesize(tmp_path / str(pictures), 1, canvas=model.canvas, pictures=pictures).path
        prints = LabelledPrints(out, fpvit.ListingOptions())
        fitted = prints.adopt_canvas(model, "v2", "embedding")
        embeddings.append(prints.templates(fitted, "embedding", 1).embeddings)
    np.testing.assert_array_equal(*embeddings)
    assert "minutiae" in decoded and not {"image", "map"} & decoded.keys()


def test_a_dry_run_writes_nothing_and_is_near_the_truth(nine, tmp_path, capsys):
    found = costs.estimate_shards(preparation.plan_synthesis(tmp_path / "a", 9, **SETTINGS))
    assert found.size_bytes == pytest.approx(sum(nine.document["files"].values()), rel=0.25)
    assert (found.prints, found.tasks) == (18, 2)
    assert found.seconds(1) > found.seconds(2) == found.seconds(1000) > 0
    assert main([*LINE, "--fingers=10", f"--out={nine.path}", "--dry-run", "--cores=2880"]) == 0
    assert main(["synthesize", "--fingers=1", f"--out={tmp_path / 'a'}", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert printed.count(" 2 to make") == printed.count("storage") == 2
    assert "on 2,880 core(s)" in printed
    assert not os.listdir(tmp_path) and len(Dataset(nine.path)) == 18


def test_a_dry_run_makes_few_prints_however_many_a_finger_has(tmp_path):
    (shard,) = preparation.plan_synthesis(tmp_path, 1, impressions=1000).shards
    assert [len(shard.prints.sample(prints)) for prints in (1, 4, 32)] == [1, 4, 32]


def test_a_dry_run_of_prepare_leaves_out_what_is_done(few, prints, shards, tmp_path, capsys):
    assert main(["prepare", str(few), f"--out={tmp_path / 'out'}", "--dry-run"]) == 0
    line = ["prepare", str(prints), f"--out={shards.path}", *flags(vars(SMALL_CANVAS), "canvas")]
    assert main([*line, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert " 4 to make" in printed and "none are left" in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--places", "need --shards"), ("--canvas.size_px=64", "need --shards"), ("--cores=9", "dry")],
)
def test_a_flag_that_would_do_nothing_is_refused(flag, message, tmp_path, capsys):
    assert main(["synthesize", "--fingers=1", f"--out={tmp_path}", flag]) == 2
    assert message in capsys.readouterr().err


def test_a_synthetic_subject_is_known_by_its_generator_and_its_number():
    origin = generator.settings_of(Generator(5, wear=0.8, varied=True))
    names = np.array([b"000002", b"070000", b"1000000"])
    record = {"data_identity": "id", "synthetic": trained_on.synthetic_record(origin, names)}

    def found(identity=None, **changes):
        subjects = ["000001", "000002", "070000", "1000001", "ann"]
        marks = [trained_on.with_subject(bytes(6), origin | changes, one) for one in subjects]
        return trained_on.synthetic_overlap(record, marks, identity)

    assert found() == found(wear=0.0, varied=False) == [1, 2]
    assert found(seed=6) == found(generator=99) == []
    assert found("id") == [1], "a test of the same shards picks prints that were held out"


@pytest.mark.slow
def test_a_run_resumes_on_an_extended_set_and_knows_its_fingers(nine, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_added", {})
    monkeypatch.setattr(LOSSES, "_entries", dict(LOSSES.built_in))

    @fpvit.register_loss("with_places")
    class WithPlaces(fpvit.Loss):
        learns_from = ("places",)

        def loss_and_metrics(self, network, batch):
            known = jnp.isfinite(batch["places"][..., 0]).sum() / batch["present"].sum()
            return {"loss": network(batch).var(), "known": known}

    data, run = shutil.copytree(nine.path, tmp_path / "data"), tmp_path / "run"
    settings = PLAIN_RUN | {"loss.kind": "with_places"}
    fpvit.train("tiny", data, run, overrides=settings)
    unbroken, training = logged(run), load_model(run).training
    assert unbroken[-1]["known"] > 0.8
    shutil.rmtree(run / "checkpoints/6")
    synthesize(data, 14)
    fpvit.train("tiny", data, run, overrides=settings, stage=tmp_path / "stage")
    assert logged(run) == unbroken
    assert load_model(run).training["trained_on"] == training["trained_on"]

    def seen(prints):
        metrics = fpvit.evaluate(prints, models=run, out=prints.with_suffix(".report"), workers=1)
        (system,) = metrics["systems"].values()
        found = system["training_overlap"]
        return found and (found["subjects"], found["images"])

    other = {"fingers": 6, "impressions": 2, "wear": 0.0, "look_alikes": True}
    images = fpvit.synthesize(tmp_path / "images", seed=21, **other)
    fpvit.prepare(images, tmp_path / "prepared", canvas=SMALL_CANVAS)
    synthesize(tmp_path / "direct", 6, wear=0.5, varied=True)
    for name in ("images", "prepared", "direct"):  # The first subject was held out.
        assert seen(tmp_path / name)[0] == ["000002", "000003"]
    assert seen(fpvit.synthesize(tmp_path / "strangers", seed=22, **other)) is None


@pytest.mark.slow
def test_workers_and_hosts_write_the_same_records(ten, prints, shards, tmp_path):
    assert_same(synthesize(tmp_path / "workers", 10, workers=2), ten)
    (first, _), (second, _) = processes.finish(*LINE, "--fingers=10", "--out", tmp_path / "hosts")
    assert "20" in first and not second
    assert_same(Dataset(tmp_path / "hosts"), ten)
    canvas = flags(vars(SMALL_CANVAS), "canvas")
    processes.finish("prepare", prints, "--out", tmp_path / "prepared", "--workers=1", *canvas)
    assert Dataset(tmp_path / "prepared").document == shards.document
    line = [
        "synthesize",
        "--fingers=3",
        "--impressions=1",
        "--seed=7",
        "--out",
        tmp_path / "images",
    ]
    processes.finish(*line)
    made = {file.name: file.read_bytes() for file in (tmp_path / "images").glob("*.png")}
    assert len(made) == 3 and made == {name: (prints / name).read_bytes() for name in made}


@pytest.mark.slow
def test_a_killed_host_ends_the_job_and_loses_only_its_own_shard(ten, tmp_path):
    own = {1: {"slow_at": "fpvit.data_prep.shard_writer.write_shard"}}
    with processes.started(*LINE, "--fingers=10", "--out", tmp_path, own=own) as hosts:
        processes.wait_until(lambda: any(tmp_path.glob(f"{UNFINISHED}/*-00000.json")), hosts)
        hosts[1].send(signal.SIGKILL)
        processes.ended(hosts[:1], 143, "host 1 has gone")
    before = stamps(tmp_path)
    assert_same(synthesize(tmp_path, 10), ten)
    assert len(before) == 1 and before.items() < stamps(tmp_path).items()


def test_two_sets_of_one_seed_cannot_be_mixed(ten, nine, tmp_path):
    with pytest.raises(fpvit.InputError, match="one seed, so they hold the same fingers"):
        Mixture([ten, nine])
    assert len(Mixture([ten, synthesize(tmp_path, 1, seed=22)]).sets) == 2
