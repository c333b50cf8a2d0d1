"""What release d061068 wrote opens and means the same, and its commands keep their JSON keys.

tests/released/make.py, as of commit 76dd2c8, made the files in tests/released/data. Never remake
them. The bounds allow for another processor's rounding.
"""

import contextlib
import dataclasses
import hashlib
import json
import shlex
import shutil
import sqlite3
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.prints.minutiae import to_iso_rows
from tests.support import flags, minutiae_of, run_command

DATA = Path(__file__).resolve().parents[1] / "released/data"
KEYS = json.loads((DATA / "keys.json").read_text())
FACTS = json.loads((DATA / "packaged.json").read_text())
GOLDEN = dict(np.load(DATA / "embeddings.npz"))
SCORES = dict(np.load(DATA / "scores.npz"))
MODES = {
    "embedding": {"rerank": False},
    "rerank": {"rerank": True},
    "minutiae": {"minutiae_only": True},
}
VECTORS = dict(np.load(DATA / "models.npz"))
TIMINGS = ("embedding_ms", "comparisons_per_second")
EXPORTED = "reproduction/runs/vit/fold0"
FIRST, MATE = "prints/000001_1.png", "prints/000001_2.png"
OWN = {"ppi": 500, "minutiae": "minutiae/iso", "minutiae_format": "iso"}

_WARPS = "rotation_deg shift_px scale distortion_px lost_core_chance crop_chance"
_OTHERS = "drop_minutiae jitter_px reshape_fingers"
PLAIN = {f"augmentation.{key}": 0 for key in f"{_WARPS} {_OTHERS}".split()}
_SHORT = {"total_steps": 4, "batch_size": 8, "log_every": 1, "checkpoint_every": 2}
_TOKENS = {"model.width": 8, "model.depth": 1, "model.heads": 2, "model.mlp_width": 8}
_TOKENS |= {"model.token_width": 4}
_CNN = {"model.width": 8, "model.stages": "1,1,1,1", "model.channels": 2, "model.map_px": 8}
# The preset, the overrides and the fold of each stored run.
RUNS = {
    "resnet_run": (
        "resnet50",
        _SHORT | PLAIN | _CNN | {"model.bottleneck": False}
        | {"folds.count": 3, "folds.test_share": 0.25, "folds.validation_share": 0.25},
        1,
    ),
    "pairs_run": ("minutiae_net", _SHORT | _TOKENS | {"validation.share": 0}, None),
}  # fmt: skip

REPRODUCTION = {
    **{f"train.{key}": 0 for key in PLAIN},
    **{f"models.vit.{key}": 8 for key in ("width", "mlp_width")},
    **{f"{s}.{p}_share": 0.25 for s in ("pretrain", "finetune") for p in ("test", "validation")},
    "models.vit.depth": 1,
    "synthetic.fingers": 8,
    "synthetic.impressions": 2,
    "pretrain.total_steps": 2,
    "finetune.total_steps": 2,
    "finetune.folds": 4,
    "train.batch_size": 8,
    "train.optimizer.kind": "adamw",
    "train.loss.kind": "softmax",
    "report.fars": "0.1",
    "report.saliency_prints": 1,
}

_OWN = "--ppi 500 --minutiae minutiae/iso --minutiae-format iso"
_LISTED = r"--layout pattern --pattern '(?P<finger>\d+)_\d' --errata errata.csv"
_MODEL = "--model calibrated"
# Each entry is some command lines, and the files whose keys are promised. "-" is the last output.
COMMANDS = {
    "compare": (
        [
            f"compare {FIRST} {MATE}",
            f"compare {FIRST} {MATE} --model v1 --minutiae-only {_OWN}",
            f"compare {FIRST} {MATE} --rerank --far 0.01 --json",
        ],
        ["-"],
    ),
    "score": (
        [
            f"score prints {_MODEL} --out a.csv --rerank --workers 1",
            f"score prints --out b.csv --minutiae-only {_OWN} --workers 1",
        ],
        ["a.csv", "b.csv"],
    ),
    "embed": ([f"embed prints --model v1 --out a.npz {_OWN} --workers 1"], ["a.npz"]),
    "gallery": (
        [
            f"enroll a.db {FIRST} --id ann {_MODEL} {_OWN} --workers 1",
            "enroll a.db prints/000002_1.png",
            "remove a.db 000002_1",
            "info a.db --ids",
            f"search a.db {MATE} --threshold 0.5 {_MODEL} {_OWN} --workers 1",
            f"search a.db {MATE} --top 1 --rerank --shortlist 2 --fpir 0.05 --json",
        ],
        ["-"],
    ),
    "export": (
        [
            "export --model v1 --format bundle --member 2 --out member",
            "export --model resnet_run/checkpoints/2 --format bundle --out step",
            "export --model reproduction/runs/vit/fold0 --format stablehlo --out a.stablehlo",
        ],
        ["member/model.json", "step/export.json", "a.stablehlo.json"],
    ),
    "evaluate": (
        [
            f"evaluate prints {_MODEL} --scores scores.csv --fuse --out a --seed 1 --save-matrix",
            f"evaluate prints --rerank --out b {_LISTED} {_OWN} --workers 1",
            f"evaluate prints {_MODEL} --scores scores.csv --fuse --fit shards "
            "--fit-scores shards.csv --out e --workers 1",
        ],
        [*(f"{out}/metrics.json" for out in "abe"), "a/matrices/prints.json"],
    ),
    "calibrate": (["calibrate shards --model pairs_run --out a --workers 1"], ["a/model.json"]),
    "fuse": (
        [
            "fuse --model pairs_run --model resnet_run --weight 1 --weight 2 --out a",
            "fuse --model pairs_run --model resnet_run --fit shards --out b --workers 1",
        ],
        ["a/model.json", "b/model.json"],
    ),
    "synthesize": (
        ["synthesize --fingers 1 --impressions 1 --out a --seed 2 --wear 0.5 --truth --workers 1"],
        ["a/synthesis.json"],
    ),
    "prepare": (
        [f"prepare prints --out a {_LISTED} {_OWN} --canvas.size_px=64 --workers 1"],
        ["a/fpvit.json", "a/labels.jsonl"],
    ),
    "train": (
        [
            "train --config tiny --config.model.name=minutiae_net --config.loss.kind=pairs "
            "--data shards --workdir a --init-from pairs_run "
            f"--stage staged {' '.join(flags(RUNS['pairs_run'][1]))}"
        ],
        ["a/run.json", "a/metrics.jsonl", "a/model/model.json"],
    ),
}  # fmt: skip
QUICK_COMMANDS = ("compare", "embed", "synthesize")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Runs each test in a copy of the stored files, with no model chosen by the environment."""
    monkeypatch.delenv("FPVIT_MODEL", raising=False)
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    (tmp_path / "errata.csv").write_text("name,finger\n000003_2,000003\n")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def embedder():
    return fpvit.load("v1", workers=1)


def packaged_weights():
    (file,) = Path(fpvit.__file__).parent.rglob(FACTS["weights"]["file"])
    return file.read_bytes()


def flattened(values, prefix=""):
    """Turns nested dictionaries into one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def keys_of(value, prefix=""):
    """Returns the dotted path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}": item for key, item in value.items()}
    return {*paths, *(key for path, item in paths.items() for key in keys_of(item, path))}


def read(path):
    return json.loads(Path(path).read_text())


def read_as_of_v1(path):
    """The release called v1 "default"."""
    return json.loads(Path(path).read_text().replace('"default"', '"v1"'))


def assert_holds_figures(found, released):
    """Every number of the released JSON is still there. Later versions may add keys."""
    now = flattened(found)
    for key, value in flattened(released).items():
        if isinstance(value, int | float) and not key.endswith(TIMINGS):
            assert now[key] == pytest.approx(value, abs=2e-3), key


def content_of(file, output):
    if file == "-":
        return json.loads(output)
    if file.endswith(".npz"):
        with np.load(file) as arrays:
            return dict.fromkeys(arrays)
    text = Path(file).read_text()
    if file.endswith(".csv"):
        return dict.fromkeys(text.splitlines()[0].split(","))
    return list(map(json.loads, text.splitlines())) if file.endswith("l") else json.loads(text)


def test_the_weights_and_the_canvas_are_those_of_the_release(embedder):
    assert hashlib.sha256(packaged_weights()).hexdigest() == FACTS["weights"]["sha256"]
    assert embedder.width == FACTS["width"]
    assert {name: getattr(embedder.canvas, name) for name in FACTS["canvas"]} == FACTS["canvas"]


def test_every_threshold_remains_and_accepts_no_more_impostors(embedder):
    """The released thresholds are too loose on other sensors, so a correction may raise one."""
    for mode, thresholds in FACTS["thresholds"].items():
        for far, released in thresholds.items():
            assert released <= embedder.thresholds[mode][far] < 1, (mode, far)


def test_the_embeddings_are_the_same():
    found = fpvit.embed("prints", "v1", workers=1)
    assert found.names == GOLDEN["names"].tolist()
    np.testing.assert_allclose(found.embeddings, GOLDEN["embeddings"], atol=1e-3)


def test_stored_minutiae_files_give_the_same_embeddings(embedder):
    found = embedder("prints", minutiae="minutiae/iso", minutiae_format="iso")
    np.testing.assert_allclose(found, np.load("embeddings_from_iso.npz")["embeddings"], atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_the_scores_are_the_same(embedder, mode):
    found = embedder.score("prints", **MODES[mode]).scores
    np.testing.assert_allclose(found, SCORES[mode], atol=2e-3)
    mates = embedder.compare("prints/000001_1.png", "prints/000001_2.png", **MODES[mode])
    assert mates.score == pytest.approx(SCORES[mode][0, 1], abs=2e-3)
    assert mates.match is True and mates.far == 0.001
    assert not embedder.compare("prints/000001_1.png", "prints/000002_1.png", **MODES[mode])


def test_the_minutiae_of_front_end_1_are_the_same():
    for name in GOLDEN["names"]:
        found = minutiae_of(Image.open(f"prints/{name}.png")).trusted()
        golden = np.loadtxt(f"minutiae/xyt-m1/{name}.xyt")
        np.testing.assert_allclose(to_iso_rows(found)[:, :2], golden[:, :2], atol=1)


def test_a_gallery_of_the_packaged_model_is_searched_and_extended():
    with contextlib.closing(sqlite3.connect("gallery_without_weights.db")) as link, link:
        values = packaged_weights(), FACTS["weights"]["file"]
        link.execute("UPDATE model SET content = ? WHERE name = ?", values)
    gallery = fpvit.Gallery("gallery_without_weights.db", workers=1)
    assert gallery.ids() == {"000002_1": 1, "ann": 1, "bare": 1}
    (plain,) = gallery.search("prints/000003_2.png")
    assert plain.id == "bare"
    assert plain.candidates[0].score == pytest.approx(SCORES["embedding"][4, 5], abs=2e-3)
    assert gallery.remove("bare") == 1
    (reranked,) = gallery.search("prints/000001_2.png", rerank=True)
    assert reranked.id == "ann"
    found = [candidate.score for candidate in reranked.candidates]
    np.testing.assert_allclose(found, SCORES["rerank"][1, [0, 2]], atol=2e-3)

    named = fpvit.Gallery("gallery_without_weights.db", "v1", workers=1)
    enrolment = named.enroll(["prints/000002_1.png", "prints/000002_2.png"])
    assert (enrolment.added, enrolment.present, len(gallery)) == (1, 1, 3)


@pytest.mark.parametrize("model", VECTORS)
def test_a_stored_model_gives_its_embeddings(model):
    found = fpvit.embed("prints", model, workers=1).embeddings
    np.testing.assert_allclose(found, VECTORS[model], atol=1e-3)


def test_a_calibrated_bundle_decides_by_its_own_thresholds():
    stored = read("calibrated/model.json")["calibration"]["thresholds"]
    embedder = fpvit.load("calibrated")
    for mode, thresholds in stored.items():
        assert thresholds and thresholds.items() <= embedder.thresholds[mode].items()
    result = embedder.compare("prints/000001_1.png", "prints/000001_2.png", far=0.01)
    assert result.threshold == stored["rerank"]["0.01"]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_resumes_with_the_same_losses(run):
    preset, overrides, fold = RUNS[run]
    log = Path(run, "metrics.jsonl")
    before = [line for line in log.read_text().splitlines() if json.loads(line)["step"] <= 2]
    log.write_text("".join(f"{line}\n" for line in before))
    fpvit.train(preset, "shards", run, overrides=overrides, fold=fold)
    assert log.read_text().splitlines()[: len(before)] == before, "it did not start again"
    entries = map(json.loads, log.read_text().splitlines())
    losses = {str(entry["step"]): entry["loss"] for entry in entries if "loss" in entry}
    assert losses == pytest.approx(read("losses.json")[run], rel=1e-3)
    assert Path(run, "checkpoints/4").is_dir()


def test_the_folds_of_a_run_choose_its_test_subjects():
    subjects = read("resnet_run/folds.json")["folds"][1]["test"]
    metrics = fpvit.evaluate("shards", out="new", models="resnet_run", test_of="resnet_run")
    assert metrics["data"]["fingers"] == len(subjects) == 2
    assert fpvit.explore(model="resnet_run").fingers[::2] == sorted(
        read("resnet_run/folds.json")["folds"][1]["validation"]
    )


def test_a_stored_stablehlo_export_gets_its_inputs():
    exported = jax.export.deserialize(bytearray(Path("exports/model.stablehlo").read_bytes()))
    found = exported.call(**fpvit.Preprocessor("exports/model.stablehlo", workers=1)("prints"))
    np.testing.assert_allclose(found, VECTORS[EXPORTED], atol=1e-3)


def test_a_stored_onnx_export_gets_its_inputs():
    session = pytest.importorskip("onnxruntime").InferenceSession("exports/model.onnx")
    (found,) = session.run(None, fpvit.Preprocessor("exports/model.onnx", workers=1)("prints"))
    np.testing.assert_allclose(found, VECTORS[EXPORTED], atol=1e-3)


def test_an_evaluation_gives_the_stored_report():
    found = fpvit.evaluate("prints", out="report", models="v1", save_matrix=True, workers=1)
    released = read_as_of_v1(DATA / "report/metrics.json")
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found["systems"], released["systems"])
    np.testing.assert_allclose(
        np.load("report/matrices/v1.npy"),
        np.load(DATA / "report/matrices/default.npy"),
        atol=2e-3,
    )
    rows = [read(root / "report/matrices/prints.json") for root in (Path(), DATA)]
    assert (rows[0]["names"], rows[0]["fingers"]) == (rows[1]["names"], rows[1]["fingers"])
    metrics = fpvit.evaluate_embeddings(GOLDEN["embeddings"], list("aabbcc"), seed=1).metrics()
    assert keys_of(released["systems"]["v1"]) <= keys_of(metrics) and metrics["eer"] == 0


def test_a_stored_score_file_is_evaluated():
    (system,) = fpvit.evaluate(scores="scores.csv", out="new")["systems"].values()
    assert (system["genuine_pairs"], system["impostor_pairs"], system["eer"]) == (3, 12, 0)


@pytest.mark.slow
def test_an_explanation_gives_the_stored_figures():
    found = fpvit.explain("prints/000001_1.png", "new", "v1")
    released = read_as_of_v1("explanation/explanation.json")
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found["prints"], released["prints"])


@pytest.mark.parametrize(
    "path", ["shards", "deepprint", "resnet_run", "recipe", "reproduction", "exports/model.onnx"]
)
def test_info_describes_what_is_stored(path):
    status, output = run_command("info", path)
    assert status == 0 and len(output.splitlines()) > 2


@pytest.mark.slow
def test_the_runs_of_a_removed_recipe_go_on_to_the_same_model():
    with pytest.raises(fpvit.InputError, match="resume each run"):
        fpvit.run_recipe("v1", "recipe")
    runs = ["recipe/vit", "recipe/minutiae_net"]
    for run in runs:
        assert run_command("train", "--data", "recipe/shards", "--workdir", run)[0] == 0
    model = fpvit.fuse(runs, "fused", weights=[0.2, 0.8])
    np.testing.assert_allclose(fpvit.load(model)("prints"), VECTORS["recipe"], atol=1e-3)


@pytest.mark.slow
def test_a_finished_reproduction_gives_the_same_results():
    released = read("reproduction/results/results.json")
    small = {"models": ["vit"], "folds": [0], "overrides": REPRODUCTION, "workers": 1}
    found = fpvit.reproduce("small", "shards", "reproduction", **small)
    assert keys_of(released) <= keys_of(found)
    assert_holds_figures(found, released)


@pytest.mark.parametrize(
    "name",
    [n if n in QUICK_COMMANDS else pytest.param(n, marks=pytest.mark.slow) for n in COMMANDS],
)
def test_a_command_gives_the_keys_that_it_gave(name, monkeypatch):
    monkeypatch.setenv("FPVIT_MODEL", "v2")  # A report has a key for each model's name.
    lines, files = COMMANDS[name]
    for line in lines:
        status, output = run_command(*shlex.split(line))
        assert status == 0 and output, line
    for file in files:
        assert set(KEYS[name][file]) <= keys_of(content_of(file, output)), file


def test_a_config_file_as_the_manual_showed_it_loads_and_takes_every_key():
    Path("mine.py").write_text(
        "from fpvit.configs import vit_concat\n"
        "def get_config():\n"
        "    config = vit_concat.get_config()\n"
        "    config.loss.kind = 'margin'\n"
        "    return config\n"
    )
    assert fpvit.load_config("mine.py").loss.kind == "margin"
    tiny = flattened(fpvit.load_config("tiny").to_dict())
    config = fpvit.load_config("mine.py", {key: str(value) for key, value in tiny.items()})
    assert tiny.items() <= flattened(config.to_dict()).items()


def test_the_embedder_and_its_results_work_as_the_manual_showed():
    embedder = fpvit.load(model="calibrated", workers=1)
    grey = np.asarray(Image.open(FIRST))
    vector = embedder(FIRST)
    assert vector.shape == (embedder.width,) and "network" in repr(embedder)
    np.testing.assert_allclose(
        embedder([grey, Image.open(FIRST)], ppi=500), [vector] * 2, atol=1e-5
    )
    described = fpvit.Fingerprint(
        grey, name="a", ppi=500, minutiae=next(Path("minutiae/iso").glob("000001_1.*")),
        minutiae_format="iso",
    )  # fmt: skip
    np.testing.assert_allclose(embedder(described), embedder(FIRST, **OWN), atol=1e-5)

    prints = [FIRST, MATE, np.zeros((300, 300), np.uint8)]
    embedded = embedder.embed(prints, distributed=False)
    assert isinstance(embedded, fpvit.Embeddings) and list(embedded.failed) == ["2"]
    assert (embedded.names, embedded.paths) == (["000001_1", "000001_2"], [FIRST, MATE])
    *_, last = streamed = list(embedder.stream(iter(prints)))
    assert isinstance(last, fpvit.Embedded) and last.embedding is None and last.failure
    assert (streamed[0].name, streamed[0].failure) == ("000001_1", None)
    scores = embedder.score(prints)
    assert isinstance(scores, fpvit.Scores) and scores.scores[0, 2] == -np.inf
    assert len(scores.names) == 3 and scores.failed == embedded.failed
    scores.save("new.csv")
    assert Path("new.csv").read_text().startswith("probe,gallery,score")

    result = fpvit.compare(FIRST, MATE, "calibrated", rerank=False, minutiae_only=False, far=0.01)
    assert isinstance(result, fpvit.Comparison) and bool(result) is result.match
    assert result.score == pytest.approx(scores.scores[0, 1], abs=1e-5)
    assert {"score", "threshold", "match", "far"} <= dataclasses.asdict(result).keys()
    assert fpvit.score([FIRST, MATE], "calibrated", workers=1, **OWN).scores.shape == (2, 2)
    assert len(list(embedder.stream(FIRST, **OWN))) == 1
    with pytest.raises(fpvit.InputError):
        embedder(prints)
    with pytest.raises(TypeError, match="minutia_format"):
        embedder(FIRST, minutia_format="iso")


def test_the_gallery_works_as_the_manual_showed():
    gallery = fpvit.Gallery(path="people.db", model="calibrated", workers=1)
    assert len(gallery) == 0 and gallery.ids() == {}
    enrolment = gallery.enroll(FIRST, id="ann", **OWN)
    assert isinstance(enrolment, fpvit.Enrolment)
    assert (enrolment.added, enrolment.present, enrolment.failed) == (1, 0, {})
    vector = fpvit.load("calibrated")("prints/000002_1.png")
    assert gallery.add(ids=["bo"], embeddings=[vector]).added == 1
    results = gallery.search(FIRST, top=1, threshold=0.999, **OWN)
    assert isinstance(results, list) and isinstance(results[0], fpvit.SearchResult)
    (candidate,) = results[0].candidates
    assert isinstance(candidate, fpvit.Candidate) and results[0] and results[0].id == "ann"
    assert (candidate.id, candidate.name, results[0].probe) == ("ann", "000001_1", "000001_1")
    assert gallery.search_embeddings([vector], top=2, fpir=0.5)[0].id == "bo"
    assert gallery.remove(ids=["ann"]) == 1 and gallery.ids() == {"bo": 1}
