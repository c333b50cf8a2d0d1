"""Damage to any stored format gives the same result as before or a message, and `check` sees it.

Set FPVIT_DAMAGE_ROUNDS to try that many times as many places.
"""

import os
import shutil

import numpy as np
import pytest

import fpvit
from fpvit.base.checksums import read_npz
from fpvit.base.storage import read_document
from fpvit.data.dataset import Dataset, describe_shards
from fpvit.inference.checkpoints import load_checkpoint
from fpvit.inference.export_manifest import describe_export
from fpvit.inference.gallery import remove
from fpvit.inference.gallery_store import Entry, Label, transaction
from fpvit.inference.model import load_model
from fpvit.inference.runs import describe_run, fold_of, read_metrics
from fpvit.inference.template import Template
from tests.damage.harm import harms
from tests.damage.make import OLD, SAMPLES, bare_vectors

ROUNDS = int(os.environ.get("FPVIT_DAMAGE_ROUNDS", "1"))
RELEASED = OLD.parents[1] / "released/data"


def plain(arrays):
    return {name: np.asarray(array).tobytes() for name, array in (arrays or {}).items()}


def search(path):
    gallery = fpvit.Gallery(path)
    return gallery.search_embeddings(bare_vectors(), top=9, threshold=0.9), gallery.ids()


def gallery_queries(path, width=8):
    """Each query must be safe by itself, since a command makes only some of them."""

    def of_model(store):
        (bundle := store.bundle()).weights()
        return bundle.files["model.json"].split()

    def of_vectors(store):
        vectors, keys = store.vectors(0, 99, width)
        store.require_all(len(keys))
        return vectors.tobytes(), keys.tolist()

    def asking(query):
        def ask(path):
            with transaction(path) as store:
                return query(store)

        return ask

    ids = ["000001_1", "000002_1", *(f"bare {n}" for n in range(6)), "absent"]
    queries = [
        of_model,
        of_vectors,
        lambda store: (store.state(), store.count_ids(99)),
        lambda store: list(store.ids()),
        lambda store: list(store.listing()),
        lambda store: [(store.keys_of(id), store.digests(id)) for id in ids],
        lambda store: [store.with_local_parts(id) for id in ids[:2]],
        lambda store: [
            (plain(one.local), one.embedding.tobytes()) for one in store.entries([1, 2])
        ],
        lambda store: (store.labels(keys := [2, 9, 14]), store.embeddings(keys)[1].tobytes()),
    ]
    return [change, *map(asking, queries)]


def change(path):
    """Changes a copy, which must not give damaged content a good checksum."""
    path = shutil.copy(path, path.with_name("changed.db"))
    removed = remove(path, "000002_1")
    with transaction(path, write=True) as store:
        vector = store.entry(1).embedding
        store.add([Entry(Label("000001_1", "new", ""), b"new", vector, None)])
        return removed, store.state().size, list(store.ids()), list(store.listing())


def training_input(path):
    return [plain(record) for record in Dataset(path).read([1, 0], ["image", "map", "minutiae"])]


SHARDS = [
    lambda path: list(Dataset(path).labels),
    lambda path: describe_shards(Dataset(path)),
    lambda path: [plain(record) for record in Dataset(path).read(range(2))],
    training_input,
]
MODEL = [lambda path: load_model(path).files()]
CHECKPOINT = [lambda path: load_checkpoint(path).files()]
TEMPLATE = [lambda path: Template.from_bytes(path).to_bytes()]
SAMPLE_TEMPLATE = min(OLD.with_name("templates").rglob("*.fpt"), default=None)


def try_harms(path, readers, flips, *, below=None, exact=True):
    """Returns how many of the harms were noticed by a reader."""
    expected, noticed = [read(path) for read in readers], 0
    assert fpvit.check(path)
    for harm in harms(below or path, flips * ROUNDS, seed=len(path.name)):
        with harm.done():
            refused = False
            try:
                for read, before in zip(readers, expected, strict=True):
                    try:
                        assert read(path) == before or not exact, "the result changed"
                    except (fpvit.InputError, OSError):  # `main` gives status 2 for these.
                        refused = True
                try:
                    passed = bool(fpvit.check(path))
                except fpvit.InputError:
                    passed = False
                assert not (exact and refused and passed), "check did not see it"
            except Exception as error:
                error.add_note(f"This followed {harm.name}.")
                raise
            noticed += refused
    return noticed


@pytest.fixture
def copy(tmp_path):
    def make(source):
        return (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)

    return make


def test_a_gallerys_queries(copy):
    path = copy(SAMPLES / "gallery.db")
    assert try_harms(path, gallery_queries(path), 80) > 60


@pytest.mark.slow
def test_a_gallerys_search(copy):
    assert try_harms(copy(SAMPLES / "gallery.db"), [search], 16) > 8


def test_shards(copy):
    assert try_harms(copy(SAMPLES / "shards"), SHARDS, 50) > 35


@pytest.mark.slow
def test_a_bundle_and_its_export(copy):
    readers = [*MODEL, describe_export, lambda path: plain(read_npz(path / "golden.npz"))]
    assert try_harms(copy(SAMPLES / "export"), readers, 24) > 25


@pytest.mark.slow
def test_a_checkpoint(copy):
    assert try_harms(copy(SAMPLES / "run/checkpoints/6"), CHECKPOINT, 14) > 5


def test_a_runs_record(copy):
    path = copy(SAMPLES / "run/run.json")
    assert try_harms(path, [lambda path: read_document(path, "fpvit run", 1)], 100) > 120


def test_a_log_gives_its_lines_unless_it_is_cut(copy):
    path = copy(SAMPLES / "run/metrics.jsonl")
    expected = read_metrics(path.parent)
    for harm in harms(path, 200 * ROUNDS, seed=0):
        with harm.done():
            try:
                found = read_metrics(path.parent)
            except fpvit.InputError:
                assert not fpvit.check(path), harm.name
                continue
            # A cut looks like a kill. `check` tells them apart by the run's checkpoints.
            assert found == expected[: len(found) if "cut" in harm.name else None], harm.name


def test_saved_embeddings(copy):
    assert try_harms(copy(SAMPLES / "embeddings.npz"), [lambda p: plain(read_npz(p))], 100) > 80


def test_a_template(copy):
    assert try_harms(copy(SAMPLE_TEMPLATE), TEMPLATE, 60) > 80


def test_files_without_checksums_give_no_traceback(copy):
    path = copy(OLD / "gallery.db")
    assert try_harms(
        path,
        gallery_queries(path, np.load(OLD / "fused.npz")["embeddings"].shape[1])[:-1],
        30,
        exact=False,
    )
    assert try_harms(copy(OLD / "shards"), SHARDS, 40, exact=False)


@pytest.mark.slow
def test_models_and_runs_without_checksums_give_no_traceback(copy):
    export = copy(OLD / "export")
    assert try_harms(export, [*MODEL, describe_export], 12, exact=False)
    run = copy(RELEASED / "resnet_run")
    shutil.rmtree(run / "checkpoints")
    assert try_harms(run, [describe_run, fold_of], 50, exact=False)
