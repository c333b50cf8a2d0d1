import contextlib
import dataclasses
import json
import re
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference import gallery_search, gallery_store
from fpvit.inference.gallery_search import choose_rule
from fpvit.inference.model import load_model
from fpvit.matching.matcher import Calibration
from tests.rounding import rounding_bound
from tests.support import changed_copy, save


def units(count, width=24, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def enrolled(prints):
    return [prints / f"00000{finger}_1.png" for finger in range(1, 5)]


@pytest.fixture(scope="module")
def people(enrolled, tmp_path_factory):
    """Four fingers under the default model. Tests that change it take a copy."""
    gallery = fpvit.Gallery(tmp_path_factory.mktemp("gallery") / "people.db")
    assert gallery.enroll(enrolled).added == 4
    return gallery


@pytest.fixture
def empty(run, tmp_path):
    return fpvit.Gallery(tmp_path / "new folder/what?#%41.db", run)


@pytest.mark.slow
@pytest.mark.parametrize("rerank", [False, True])
def test_a_search_gives_the_scores_of_score_and_rejects_strangers(
    rerank, people, enrolled, prints, grey
):
    probes = [prints / "000002_2.png", prints / "000009_1.png"]
    mate, blank, stranger = people.search([probes[0], 0 * grey, probes[1]], rerank=rerank, top=9)
    scores = fpvit.score([*probes, *enrolled], rerank=rerank).scores[:2, 2:]
    for result, row in zip((mate, stranger), scores, strict=True):
        assert [c.id for c in result.candidates] == [enrolled[i].stem for i in np.argsort(-row)]
        np.testing.assert_allclose([c.score for c in result.candidates], -np.sort(-row), atol=1e-4)
    assert (mate.match, mate.id, stranger.match, stranger.id) == (True, "000002_1", False, None)
    assert list(map(bool, (mate, blank, stranger))) == [True, False, False]
    assert (blank.match, blank.candidates, blank.failure) == (None, [], "the image is blank")
    thresholds = load_model(None).calibration.thresholds["rerank" if rerank else "embedding"]
    assert (mate.threshold, mate.fpir) == (thresholds["0.001"], pytest.approx(1 - 0.999**4))


def test_a_list_of_results_is_true_only_if_it_holds_a_match(people, prints):
    mate, stranger = prints / "000002_2.png", prints / "000009_1.png"
    results = people.search(stranger)
    assert not results and isinstance(results, list) and len(results) == 1
    assert people.search(mate) and people.search([stranger, mate])
    vectors = fpvit.load()([mate, stranger])
    assert people.search_embeddings(vectors[0]) and not people.search_embeddings(vectors[1])


@pytest.mark.parametrize("killed_enrolment", [False, True])
def test_a_new_gallery_finds_nobody_and_writes_nothing(killed_enrolment, grey, tmp_path):
    if killed_enrolment:
        (tmp_path / "new.db").touch()
    gallery = fpvit.Gallery(tmp_path / "new.db")
    searches = gallery.search(grey, rerank=True), gallery.search_embeddings(units(1, 1024))
    for (result,) in searches:
        assert (result.match, result.id, result.candidates) == (False, None, [])
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [0] * killed_enrolment


def test_a_batch_of_only_unusable_probes_is_listed(empty, grey, monkeypatch):
    monkeypatch.setattr(gallery_search, "MOST_PROBES", 1)
    empty.add(list("abc"), units(3))
    blank, usable = empty.search([0 * grey, grey])
    assert (blank.failure, len(usable.candidates)) == ("the image is blank", 3)
    with pytest.raises(fpvit.InputError, match="0: the image is blank"):
        empty.search(0 * grey)


def test_only_the_shortlist_is_reranked(people, prints):
    """The probe has the minutiae of one finger, and an embedding that is a little like another."""
    own, other = fpvit.load().template([prints / "000002_2.png", prints / "000003_1.png"])
    vector = 0.2 * other.embedding + units(1, 1024)[0]
    probe = dataclasses.replace(own, embedding=vector / np.linalg.norm(vector))
    assert people.search(probe, rerank=False)[0].candidates[0].id == "000003_1"
    assert people.search(probe, rerank=True, top=1)[0].id == "000002_1"
    (short,) = people.search(probe, rerank=True, top=1, shortlist=1)
    assert (short.candidates[0].id, short.match) == ("000003_1", False)


@pytest.mark.parametrize(("resident_blocks", "accelerators"), [(0, 0), (1, 0), (9, 0), (1 / 8, 8)])
def test_the_best_ids_are_exact_through_changes(
    resident_blocks, accelerators, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(gallery_search, "accelerator_count", lambda: accelerators)
    monkeypatch.setattr(gallery_search, "ON_DEVICES_FROM", 0)
    empty = fpvit.Gallery(tmp_path / "g.db", run)
    monkeypatch.setattr(gallery_search, "RESIDENT_BYTES", int(resident_blocks * 4096 * 24 * 4))
    vectors, probes = units(9000), units(5, seed=1)
    ids = np.array([f"id {n}" for n in np.random.default_rng(0).integers(0, 3000, 9000)], object)
    # One id whose many prints crowd the top.
    vectors[:300], ids[:300] = probes[0] + 0.02 * units(300, seed=2), "crowd"
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def check(there):
        for _ in range(3):
            for probe, result in zip(probes, empty.search_embeddings(probes, top=7), strict=True):
                order = np.flatnonzero(there)[np.argsort(-(vectors[there] @ probe))]
                assert [c.id for c in result.candidates] == list(dict.fromkeys(ids[order]))[:7]

    empty.add(ids[:5000], vectors[:5000])
    check(np.arange(9000) < 5000)
    assert empty.add(ids, vectors).present == 5000
    check(np.ones(9000, bool))
    assert empty.remove("crowd") == 300
    check(ids != "crowd")


def test_equal_scores_are_listed_in_the_order_of_enrolment(empty):
    vectors = units(5000)
    vectors[::2] = vectors[0]
    empty.add([f"{n:04}" for n in range(5000)], vectors)
    tied, opposite = empty.search_embeddings([vectors[0], -vectors[0]], top=3)
    assert [c.id for c in tied.candidates] == ["0000", "0002", "0004"]
    assert [int(c.id) for c in opposite.candidates] == list(np.argsort(vectors @ vectors[0])[:3])


def test_enrolling_again_adds_nothing_and_a_name_never_joins_an_id(empty, prints, grey, tmp_path):
    first = shutil.copy(prints / "000001_1.png", save(grey, tmp_path / "ann/1.png"))
    second = shutil.copy(prints / "000002_1.png", save(grey, tmp_path / "bob/1.png"))
    blank = save(0 * grey, tmp_path / "blank.png")
    with pytest.raises(fpvit.InputError, match="No image could be used"):
        empty.enroll(blank)
    assert not empty.path.exists()
    done = empty.enroll([first, blank])
    assert (done.added, done.present, done.failed) == (1, 0, {"blank": "the image is blank"})
    again = empty.enroll([first, blank])
    assert (again.added, again.present) == (0, 1)
    for other in (second, fpvit.Fingerprint(first, ppi=600)):
        with pytest.raises(fpvit.InputError, match="The id '1' is taken"):
            empty.enroll([prints / "000003_1.png", other])
    with pytest.raises(fpvit.InputError, match="no name to be its id"):
        empty.enroll(grey)
    assert empty.enroll([second, grey, grey], id="bob").added == 2
    assert (empty.ids(), len(empty)) == ({"1": 1, "bob": 2}, 3)
    assert empty.path.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_removal_leaves_no_trace_in_the_file(people, prints, tmp_path):
    gallery = fpvit.Gallery(shutil.copy(people.path, tmp_path))
    secret = "'; DROP TABLE prints; -- Zoë"
    gallery.enroll([prints / "000007_1.png", prints / "000007_2.png"], id=secret)
    gallery.add([f"later {n}" for n in range(200)], units(200, 1024))
    with contextlib.closing(sqlite3.connect(gallery.path)) as link:
        query = (
            "SELECT digest, embedding, content FROM prints JOIN templates USING (key) WHERE id=?"
        )
        blobs = [blob for row in link.execute(query, (secret,)) for blob in row]
    traces = [secret.encode(), b"000007_", *(blob[16:32] for blob in blobs)]
    assert all(trace in gallery.path.read_bytes() for trace in traces)
    with pytest.raises(fpvit.InputError, match="no id 'absent', so nothing was removed"):
        gallery.remove([secret, "absent"])
    assert gallery.remove([secret, secret]) == 2
    assert not any(trace in gallery.path.read_bytes() for trace in traces)
    assert (list(tmp_path.iterdir()), len(gallery)) == ([gallery.path], 204)
    with pytest.raises(fpvit.InputError, match="added as a bare embedding"):
        gallery.search(prints / "000001_2.png", rerank=True, threshold=0.3)
    gallery.remove([f"later {n}" for n in range(1, 200)])
    gallery.enroll(prints / "000007_1.png", id="later 0")
    assert gallery.search(prints / "000007_2.png", rerank=True)[0].id == "later 0"


def test_no_stale_copy_of_an_id_outlives_it_even_if_the_removal_is_cut_short(empty, monkeypatch):
    rng = np.random.default_rng(0)
    ids = [rng.bytes(8).hex() for _ in range(20_000)]
    empty.add(ids, units(20_000))
    with monkeypatch.context() as patch:
        patch.setattr("fpvit.inference.gallery.sweep", lambda path: None)
        empty.remove(ids[::2])
    with pytest.raises(fpvit.InputError, match="has no id"):
        empty.remove(ids[::2])
    content = empty.path.read_bytes()
    runs = re.findall(rb"(?=([0-9a-f]{16}))", content)
    assert set(ids) & set(map(bytes.decode, runs)) == set(ids[1::2])


def test_a_search_warns_of_other_minutiae_in_the_gallery(empty, grey, caplog):
    rows = [[180, 200, 44], [150, 220, 90], [200, 170, 10]]
    empty.enroll(fpvit.Fingerprint(grey, name="a", minutiae=rows))
    empty.search(grey)
    assert "enrolled with other minutiae (rows) than the probes have (builtin)" in caplog.text


def test_a_gallery_keeps_its_model_and_refuses_another(run, prints, tmp_path):
    model, path = shutil.copytree(run / "model", tmp_path / "model"), tmp_path / "g.db"
    opened_before = fpvit.Gallery(path, changed_copy(run, tmp_path / "other", nudge=1e-4))
    fpvit.Gallery(path, model).enroll(prints / "000001_1.png")
    shutil.rmtree(model)
    (result,) = fpvit.Gallery(path).search(prints / "000001_1.png")
    assert (result.match, result.candidates[0].score) == (
        None,
        pytest.approx(1, abs=rounding_bound(24)),
    )
    for attempt in (
        lambda: fpvit.Gallery(path, "v2"),
        lambda: opened_before.enroll(prints / "000002_1.png"),
        lambda: opened_before.search(prints / "000002_1.png"),
    ):
        with pytest.raises(fpvit.InputError, match="made with another model"):
            attempt()
    thresholds = Calibration(thresholds={"embedding": {"0.001": 0.9}})
    calibrated = changed_copy(run, tmp_path / "calibrated", calibration=thresholds)
    assert fpvit.Gallery(path, calibrated).search(prints / "000001_1.png")[0].match


def test_threads_share_a_gallery(empty):
    vectors = units(64)

    def work(index):
        empty.add([str(index)], vectors[index])
        return empty.search_embeddings(vectors[index], threshold=0.999)[0].id

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(64))) == list(map(str, range(64)))


@pytest.mark.parametrize(
    ("size", "fpir", "far", "warning"),
    [
        (1, None, 0.001, ""),
        (1, 0.1, 0.1, ""),
        (10, None, 0.001, ""),
        (11, None, 0.0001, ""),
        (1000, 0.1, 0.0001, ""),
        (1000, None, 0.0001, "about 9.5% of strangers"),
        (1054, None, None, "no decision"),
    ],
)
def test_the_threshold_tightens_with_the_gallery(size, fpir, far, warning, caplog):
    stored = {"0.1": 0.3, "0.01": 0.4, "0.001": 0.5, "0.0001": 0.6}
    rule = choose_rule(stored, size, fpir)
    assert rule.threshold == stored.get(str(far))
    assert rule.fpir == (far and pytest.approx(1 - (1 - far) ** size))
    assert warning in caplog.text if warning else not caplog.text


def test_files_that_are_no_gallery_are_named_and_left_alone(people, prints, tmp_path, monkeypatch):
    def refused(path, message):
        before = path.read_bytes()
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.Gallery(path).enroll(prints / "000009_1.png")
        assert path.read_bytes() == before

    refused(prints / "000001_1.png", "not an fpvit gallery")
    (tmp_path / "cut.db").write_bytes(people.path.read_bytes()[:1_000_000])
    refused(tmp_path / "cut.db", "cut short or damaged")
    shutil.copy(people.path, tmp_path / "new.db")
    for name, statement, message in (
        ("other.db", "CREATE TABLE t (x)", "another program's database"),
        ("new.db", "PRAGMA user_version = 4", "Upgrade fpvit"),
    ):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as link:
            link.execute(statement)
        refused(tmp_path / name, message)
    monkeypatch.setattr(gallery_store, "_WAIT_S", 0.05)
    with contextlib.closing(sqlite3.connect(people.path)) as link:
        link.execute("BEGIN EXCLUSIVE")
        with pytest.raises(fpvit.InputError, match="locked by another program"):
            len(people)


def test_bad_vectors_and_ids_store_nothing(empty):
    for ids, vectors, message in (
        (["a"], units(1, 25), "gives 24 values"),
        (["a"], 2 * units(1), "unit vectors"),
        (["a"], np.nan * units(1), "unit vectors"),
        (["a", "b"], units(1), "2 ids for 1"),
        (["a", " "], units(2), "An id is text"),
    ):
        with pytest.raises(fpvit.InputError, match=message):
            empty.add(ids, vectors)
    assert (len(empty), empty.ids()) == (0, {})


@pytest.mark.slow
def test_the_commands(people, prints, tmp_path, capsys):
    def call(command, *arguments, status=0):
        assert main([command, str(tmp_path / "people.db"), *map(str, arguments)]) == status
        return capsys.readouterr()[bool(status)]

    shutil.copy(people.path, tmp_path)
    probe, odd = prints / "000006_2.png", "x\n\x1b[2J"
    threshold = fpvit.load().thresholds["rerank"]["0.001"]
    assert f"000006_2: no match (threshold {threshold:.4f}, FPIR about 0.4%)" in call(
        "search", probe
    )
    assert "1 print(s) enrolled" in call("enroll", prints / "000006_1.png", "--id", odd)
    assert f"000006_2: match {odd!r}" in call("search", probe)
    (result,) = json.loads(call("search", probe, "--json", "--top", 2, "--threshold", 0.5))
    assert (result["id"], len(result["candidates"]), result["threshold"]) == (odd, 2, 0.5)
    assert "strictest threshold" in call("search", probe, "--fpir", 1e-9, status=2)
    assert "5 print(s)" in call("info")
    assert call("info", "--ids").splitlines() == [*people.ids(), repr(odd)]
    assert "5 print(s) erased" in call("remove", odd, *people.ids())
    assert json.loads(call("search", probe, "--json"))[0]["match"] is False
