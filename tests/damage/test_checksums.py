"""Each kind of damage gets the right message, and older files gain checksums."""

import contextlib
import json
import shutil
import sqlite3

import jax
import numpy as np
import pytest
from fake_buckets import on_disk
from jax.sharding import NamedSharding, PartitionSpec

import fpvit
from fpvit.base.checksums import is_intact, is_sealed, sealed
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import any_path, decode_document, encode_json, make_document
from fpvit.cli.main import main
from fpvit.data.dataset import Dataset
from fpvit.data.staging import staged
from fpvit.inference import checkpoints
from fpvit.inference.checkpoints import changed_arrays, checksums_of
from fpvit.inference.gallery import remove
from fpvit.inference.gallery_store import Entry, Label, transaction
from fpvit.inference.runs import read_metrics
from tests.damage.harm import flip, flipped
from tests.damage.make import OLD, SAMPLES, SETTINGS, bare_vectors
from tests.stored.make import RUN
from tests.support import SMALL_RUN, logged


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "stored")


def states(path, **options):
    return [(one.kind, one.state) for one in fpvit.check(path, **options).findings]


def contents(gallery):
    with transaction(gallery) as store:
        entries = [store.entry(key) for key, _, _ in store.listing()]
    return [
        (
            one.label,
            one.digest,
            one.embedding.tolist(),
            one.local and one.local.apply(np.ndarray.tolist),
        )
        for one in entries
    ]


def test_no_flipped_bit_changes_a_document_or_makes_it_an_unchecked_one():
    content = {"threshold": 0.5464, "names": ["é", None], "by": {"0.001": 1}}
    encoded = encode_json(make_document("fpvit test", 1, content))
    expected = decode_document(encoded.replace(b"\n", b"\r\n"), "x", "fpvit test", 1)
    assert expected == {"format": "fpvit test", "format_version": 1, **content}
    for at, bit in np.ndindex(len(encoded), 8):
        with contextlib.suppress(fpvit.InputError):
            assert decode_document(flipped(encoded, at, bit), "x", "fpvit test", 1) == expected
            assert is_sealed(json.loads(flipped(encoded, at, bit)))
    assert is_intact(json.loads(json.dumps(sealed({"numbered": {10: (1, 2), 9: np.nan}}))))


def test_the_stored_samples_are_intact_and_mean_the_same(stored, capsys):
    assert main(["check", str(stored), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {one["state"] for one in report["findings"]} == {"intact"} and not report["ignored"]
    kinds = {"arrays", "checkpoint", "export", "gallery", "log", "model", "run", "shards"}
    assert {one["kind"] for one in report["findings"]} == kinds
    vectors = np.load(stored / "embeddings.npz")["embeddings"]
    results = fpvit.Gallery(stored / "gallery.db").search_embeddings(vectors, threshold=0.9999)
    assert [result.id for result in results] == ["000001_1", "000002_1"]


@pytest.mark.slow
def test_files_of_the_release_pass_as_unchecked():
    found = states(OLD) + states(OLD.parents[1] / "released/data/exports")
    assert {state for kind, state in found if kind not in ("arrays", "synthetic set")} == {
        "unchecked"
    }


def test_a_flipped_embedding_is_named_and_the_rest_is_saved(stored, tmp_path, capsys):
    path, new = stored / "gallery.db", tmp_path / "new.db"
    before = contents(path)
    flip(path, bare_vectors()[5].tobytes(), offset=3, bit=6)
    with pytest.raises(fpvit.InputError, match=r"is damaged \(the embedding of entry 8.*'bare 2'"):
        fpvit.Gallery(path).search_embeddings(bare_vectors()[0], threshold=0.9)
    assert main(["check", str(path)]) == 2
    said = capsys.readouterr().out
    assert "13 of 14 print(s) are intact" in said and "Enrol again: 'bare 2'." in said
    damaged = path.read_bytes()
    assert states(path, save_to=new) == [("gallery", "damaged"), ("gallery", "intact")]
    assert contents(new) == before[:7] + before[8:] and fpvit.check(new)
    assert (path.read_bytes(), new.stat().st_mode & 0o077) == (damaged, 0)
    with pytest.raises(fpvit.InputError, match="exists"):
        fpvit.check(path, save_to=new)
    assert remove(path, "bare 2") == 2 and fpvit.check(path)


def test_a_gallery_with_a_flipped_setting_is_saved_with_a_copy_of_its_model(stored, tmp_path):
    path, new = stored / "gallery.db", tmp_path / "new.db"
    flip(path, b'"cosine_share": 0.1', offset=18)
    with pytest.raises(fpvit.InputError, match=r"gallery\.db/model\.json is damaged"):
        fpvit.Gallery(path)
    for model, message in ((None, "Give a copy"), (OLD / "run", "does not name the weights")):
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.check(path, save_to=new, model=model)
    fpvit.check(path, save_to=new, model=stored / "export")
    assert len(fpvit.Gallery(new)) == 14


def test_a_large_gallery_notices_hidden_rows_and_is_saved_around_them(stored, tmp_path):
    path, vector = stored / "gallery.db", bare_vectors()[0]
    with transaction(path, write=True) as store:
        store.add(Entry(Label(str(n), "x" * 900, "", n / 7), b"", vector, None) for n in range(300))
        assert store.labels([22])[22].quality == 1
    whole = path.read_bytes()
    count = whole.rindex(b"150xxx") // 32768 * 32768 + 4  # This byte counts the rows of a page.
    path.write_bytes(whole[:count] + bytes([whole[count] - 1]) + whole[count + 1 :])
    with pytest.raises(fpvit.InputError, match="its list of prints"):
        fpvit.Gallery(path).search_embeddings(vector, threshold=0.9)
    assert "313 of 314" in fpvit.check(path).findings[0].detail
    path.write_bytes(whole[:-40_000])
    assert not fpvit.check(path, save_to=tmp_path / "new.db")
    assert 240 < len(saved := contents(tmp_path / "new.db")) < 314
    path.write_bytes(whole)
    assert all(entry in contents(path)[: len(saved) + 40] for entry in saved[::50])


@pytest.mark.parametrize("version", [0, 1])
def test_a_gallery_cannot_pass_for_one_without_checksums(version, stored):
    with contextlib.closing(sqlite3.connect(stored / "gallery.db")) as link:
        link.execute(f"PRAGMA user_version = {version}")
    with pytest.raises(fpvit.InputError, match="is damaged"):
        fpvit.Gallery(stored / "gallery.db")


def test_an_old_gallery_gains_checksums_at_its_first_change(tmp_path):
    path = shutil.copy(OLD / "gallery.db", tmp_path / "g.db")
    before = contents(path)
    with pytest.raises(fpvit.InputError, match="nothing was removed"):
        remove(path, "absent")
    with pytest.raises(KeyError), transaction(path, write=True) as store:
        store.remove("000001_1")
        raise KeyError
    assert path.read_bytes() == (OLD / "gallery.db").read_bytes()
    assert states(path) == [("gallery", "unchecked")]
    with transaction(path, write=True) as store:
        store.add([Entry(Label("new", "new", ""), b"1", np.array(before[0][2]), None)])
        assert is_sealed(json.loads(store.bundle().files["model.json"]))
    assert contents(path)[:2] == before and states(path) == [("gallery", "intact")]
    flip(path, np.float32(before[1][2]).tobytes())  # This is the lowest bit of a value.
    assert states(path) == [("gallery", "damaged")]


def test_an_upgrade_does_not_vouch_for_a_print_that_is_plainly_damaged(tmp_path):
    path = shutil.copy(OLD / "gallery.db", tmp_path / "g.db")
    flip(path, np.float32(contents(path)[1][2]).tobytes(), offset=3, bit=6)
    for _ in range(2):
        with pytest.raises(fpvit.InputError, match="the embedding of entry 2"):
            contents(path)
        with contextlib.suppress(fpvit.InputError):
            remove(path, "000001_1")
    assert remove(path, "000002_1") == 1 and states(path) == [("gallery", "intact")]


@pytest.mark.parametrize("sample", [SAMPLES, OLD])
def test_a_flipped_label_is_noticed_even_in_shards_without_checksums(sample, tmp_path):
    path = shutil.copytree(sample / "shards", tmp_path / "shards")
    flip(path / "labels.jsonl", b'"finger": "000002', offset=16)
    with pytest.raises(fpvit.InputError, match=r"labels\.jsonl"):
        list(Dataset(path).canvases(np.arange(2)))
    assert states(path / "labels.jsonl") == [("shards", "damaged")]


def test_a_staged_copy_with_damaged_labels_is_mended(tmp_path):
    shards = Dataset(SAMPLES / "shards")
    with staged(shards, tmp_path) as copy:
        flip(copy.path / "labels.jsonl", b"000002")
    with staged(shards, tmp_path) as copy:
        assert copy.labels == shards.labels


def test_an_arrays_checksum_is_verified_whatever_devices_held_it():
    values = np.arange(48, dtype=np.float32).reshape(6, 8)
    for spec in (PartitionSpec(), PartitionSpec(None, "fsdp")):
        records = checksums_of(
            {"a": jax.device_put(values, NamedSharding(make_mesh(fsdp=4), spec))}
        )
        assert changed_arrays({"a": values}, records) == []
        for other in (np.nextafter(values, 1), np.roll(values, 2, 1), values.view(np.int32)):
            assert changed_arrays({"a": other}, records) == ["a"]
        assert changed_arrays({"b": values}, records) == ["a", "b"]


def test_a_checkpoint_that_orbax_reads_with_other_weights_is_refused(stored, bucket, monkeypatch):
    folder = stored / "run/checkpoints"
    shutil.rmtree(folder / "6/default")
    shutil.copytree(folder / "3/default", folder / "6/default")
    with pytest.raises(fpvit.InputError, match="does not agree with its checksum"):
        fpvit.export(stored / "new", folder / "6", format="bundle")
    shutil.copytree(folder, on_disk(f"{bucket}/steps"))
    for_orbax = checkpoints.for_orbax  # Orbax must never be given a URL.
    monkeypatch.setattr(checkpoints, "for_orbax", lambda path: for_orbax(on_disk(path)))
    remote = any_path(f"{bucket}/steps")
    assert checkpoints.intact_step(remote) == 3
    checkpoints.set_aside_after(remote, 3)
    assert checkpoints.whole_steps(remote) == [3]
    assert (remote / "6.damaged/default/_METADATA").is_file()


@pytest.mark.slow
def test_a_stored_run_resumes_and_an_old_one_gains_checksums(stored, tmp_path):
    shutil.rmtree(stored / "run/checkpoints/6")
    with (stored / "run/metrics.jsonl").open("ab") as log:
        log.write(bytes(40))  # A power cut leaves these.
    fpvit.train("tiny", stored / "shards", stored / "run", overrides=SETTINGS)
    losses = [[one["loss"] for one in read_metrics(r / "run")[1:]] for r in (stored, SAMPLES)]
    np.testing.assert_allclose(*losses, rtol=1e-3)

    run = shutil.copytree(OLD / "run", tmp_path / "old")
    fpvit.train("tiny", OLD / "shards", run, overrides=RUN)
    old = {one.path for one in fpvit.check(run).findings if one.state != "intact"}
    assert old == {str(run / "checkpoints/3"), str(run / "metrics.jsonl")}


@pytest.mark.slow
def test_a_lost_log_does_not_cost_the_best_model(run, shards, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(copy / "checkpoints/6")
    document = json.loads((copy / "model/model.json").read_text())
    document["training"] |= {"step": 3, "validation_eer": -1.0}
    (copy / "model/model.json").write_bytes(best := encode_json(sealed(document)))
    (copy / "metrics.jsonl").write_text("")
    assert ("log", "damaged") in states(copy)
    fpvit.train("tiny", shards.path, copy, overrides=SMALL_RUN)
    assert (copy / "model/model.json").read_bytes() == best
    assert logged(copy) == logged(run)[4:]


@pytest.mark.parametrize(
    ("command", "file", "change", "message"),
    [
        ("check {}/shards", "shards/features.json", None, "features.json is missing"),
        ("check {}/shards", "shards/dataset_info.json", lambda b: b[:50], "dataset_info.json"),
        ("info {}/shards", "shards/fpvit.json", lambda b: b.replace(b"files", b"filed"), "damaged"),
        ("info {}/run", "run/metrics.jsonl", lambda b: b[:50] + bytes(9) + b[59:], "damaged (line"),
        ("info {}/gallery.db", "gallery.db", lambda b: b[:100] + bytes(4096) + b[4196:], "damaged"),
        (
            "export --model {0}/run --format bundle --out {0}/a",
            "run/model/model.json",
            None,
            "lacks",
        ),
        (
            "evaluate {0}/shards --model {0}/run --out {0}/a",
            "shards/labels.jsonl",
            lambda b: b.replace(b"{", b"["),
            "labels.jsonl is damaged",
        ),
    ],
)
@pytest.mark.parametrize("sample", [SAMPLES, OLD])
def test_a_command_gives_a_message_and_status_2(
    sample, command, file, change, message, tmp_path, capsys
):
    root = shutil.copytree(sample, tmp_path / "stored")
    content = (root / file).read_bytes()
    (root / file).write_bytes(change(content)) if change else (root / file).unlink()
    assert main(command.format(root).split()) == 2
    assert message in "".join(capsys.readouterr())


def test_check_covers_matrices_pictures_and_exports_and_refuses_other_files(shards, run, tmp_path):
    fpvit.evaluate(shards.path, models=run, out=tmp_path / "report", save_matrix=True)
    assert set(states(tmp_path / "report")) == {("document", "intact"), ("file", "intact")}
    flip(next((tmp_path / "report").rglob("*.npy")), b"NUMPY", offset=500)
    assert ("file", "damaged") in states(tmp_path / "report")

    prints = shutil.copytree(OLD / "prints", tmp_path / "prints")
    flip(prints / "000001_1.png", b"IDAT", offset=99)
    (prints / "000002_1.png").unlink()
    detail = fpvit.check(prints).findings[0].detail
    assert "000001_1.png is damaged" in detail and "1 of its 2 images are missing" in detail

    exports = shutil.copytree(OLD.parents[1] / "released/data/exports", tmp_path / "exports")
    (exports / "model.onnx").unlink()
    assert states(exports) == [("export", "damaged"), ("export", "unchecked")]

    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.json").write_text('{"layers": 3}')
    with contextlib.closing(sqlite3.connect(tmp_path / "other/their.db")) as link:
        link.execute("CREATE TABLE t (x)")
    with pytest.raises(fpvit.InputError, match="holds nothing that fpvit stores"):
        fpvit.check(tmp_path / "other")
