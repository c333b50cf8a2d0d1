"""An exported bundle is uploaded as it is to a stand-in for the hub, and used from there."""

import dataclasses
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

import fpvit
from fpvit.base.checksums import sealed
from fpvit.cli.main import main
from fpvit.data.dataset import Dataset
from fpvit.evaluation.labelled import canvases_in
from fpvit.inference import hub, trained_on
from fpvit.inference.model import load_model
from fpvit.inference.model_card import for_sharing, model_card
from fpvit.inference.model_files import PACKAGED, recorded_name
from fpvit.networks.table import from_training_config
from fpvit.training.job import initial_weights
from tests.support import SMALL_RUN

STORED = Path(__file__).parents[1] / "stored/76dd2c8"
NAME = "hf:lab/model"


class Hub(ThreadingHTTPServer):
    """Serves the repository lab/model on loopback, with the headers that the real hub sends."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.commits, self.asked, self.is_private = {}, [], False
        self.url = f"http://127.0.0.1:{self.server_port}"

    def upload(self, files):
        if isinstance(files, Path):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits |= dict.fromkeys([commit, "main"], (commit, files))
        return commit


class _Request(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, revision, name = re.match(r"/(.+)/resolve/(.+?)/(.+)", self.path).groups()
        self.server.asked.append(name)
        commit, files = self.server.commits.get(revision, (None, {}))
        is_hidden = self.server.is_private and "Authorization" not in self.headers
        status, content, headers = 404, b"", {"X-Repo-Commit": commit or ""}
        if repository != "lab/model" or is_hidden:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif name not in files:
            headers["X-Error-Code"] = "EntryNotFound" if commit else "RevisionNotFound"
        else:
            status, content = 200, files[name]
            headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The client reads HF_ENDPOINT and its other variables only once, so these are set instead."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_TOKEN_PATH": str(tmp_path / "token"), "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield server
        server.shutdown()


def edited(change):
    """Returns the files of a bundle whose maker has changed them, and mended their checksums."""
    document = json.loads((STORED / "adapted/model.json").read_text())
    file = document["weights"]["file"]
    weights = safetensors.numpy.load_file(STORED / "adapted" / file)
    change(document, weights)
    content = safetensors.numpy.save(weights)
    document["weights"]["sha256"] = hashlib.sha256(content).hexdigest()
    del document["checksum"]
    return {"model.json": json.dumps(sealed(document)).encode(), file: content}


def test_a_model_from_the_hub_gives_the_vectors_of_its_folder(served, grey, capsys):
    files = {file.name: file.read_bytes() for file in (STORED / "adapted").iterdir()}
    commit = served.upload(files | {"network.py": b"raise SystemExit", "weights.pkl": b""})
    np.testing.assert_array_equal(fpvit.load(NAME)(grey), fpvit.load(STORED / "adapted")(grey))
    assert set(served.asked) == {"model.json", "weights-44c59b1f8d6d.safetensors"}
    assert recorded_name(NAME) == recorded_name(f"{NAME}@main") == f"{NAME}@{commit}"
    assert main(["info", NAME]) == main(["check", NAME]) == 0
    assert "minutiae_transformer" in capsys.readouterr().out


def test_a_commit_and_a_gallery_keep_their_model_when_the_hub_moves_on(
    served, grey, tmp_path, monkeypatch
):
    first, path = served.upload(STORED / "adapted"), tmp_path / "people.db"
    fpvit.Gallery(path, NAME).enroll(grey, id="ann")
    served.upload(PACKAGED["v2"].folder)
    assert fpvit.load(NAME).width == 1024
    with pytest.raises(fpvit.InputError, match="model"):
        fpvit.Gallery(path, NAME)
    served.asked.clear()
    assert fpvit.load(f"{NAME}@{first}").width == 128
    assert fpvit.Gallery(path).search(grey)[0].candidates[0].id == "ann"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fpvit.load(NAME).width == 1024 and not served.asked
    with pytest.raises(fpvit.InputError, match="not in this machine's cache"):
        fpvit.load("hf:lab/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:lab/other", "shows no model"),
        (f"{NAME}@v9", "no branch, tag or commit"),
        (NAME, "no whole fpvit bundle"),
        *((name, "must be hf:OWNER/NAME") for name in ("hf:", "hf://lab/model", f"{NAME}@../a")),
    ],
)
def test_a_mistaken_name_gets_its_reason(name, message, served, capsys):
    served.upload({"config.json": b"{}", "model.safetensors": b""})
    assert main(["compare", *map(str, STORED.glob("prints/000001_?.png")), "--model", name]) == 2
    assert message in capsys.readouterr().err
    assert not hub.holds_bundle(name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, w: d["weights"].update(file="../a.safetensors"), "as its weights"),
        (lambda d, w: d["weights"].update(file="weights.pkl"), "as its weights"),
        (lambda d, w: w.update({"project.bias": np.zeros(1, np.float32)}), "do not fit"),
        (lambda d, w: d.update(identity=PACKAGED["v2"].digest), "identity of another model"),
        (lambda d, w: d.update(architecture={"name": "n"}, code={"n": "this"}), "does not run"),
    ],
)
def test_a_bundle_that_is_not_what_it_says_is_never_used(change, message, served):
    served.upload(edited(change))
    for _ in ("downloaded", "cached"):
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.load(NAME)


def test_workers_cannot_fetch_a_private_model(served):
    served.upload(STORED / "adapted")
    hub.require_public(NAME)
    served.is_private = True
    assert fpvit.load(NAME).width == 128
    with pytest.raises(fpvit.InputError, match="workers get no token"):
        hub.require_public(NAME)


def test_a_shared_model_names_nobody_and_still_knows_its_training_prints(run, shards):
    model, secret = load_model(run), "ann_smith"
    (record,) = model.training["trained_on"]
    first = model.training | {"data": secret, "trained_on": [record | {"data": secret}]}
    first |= {"before": {"published": secret}, f"validation_eer/{secret}": 0.1}
    training = {"members": [first], "fitted_on": secret, "data": f"synthetic seed 3 + {secret}"}
    calibration = dataclasses.replace(model.calibration, source={"data": secret, "prints": 9})
    named = dataclasses.replace(model, training=training, calibration=calibration)
    shared = for_sharing(named)
    assert shared.identity == model.identity
    assert secret.encode() not in shared.files()["model.json"] + model_card(named)
    assert shared.training["data"] == "synthetic seed 3 + unnamed prints"

    labels = Dataset(shards.path).labels
    subjects = [label.subject for label in labels]
    canvases = canvases_in(shards, [label.name for label in labels])
    marks = [trained_on.mark_of(one.product) for one in canvases]
    seen = [trained_on.overlap(one.training, subjects, marks).subjects for one in (named, shared)]
    assert seen[0] == seen[1] != []
    by_name = (subjects, [trained_on.NO_MARK] * len(subjects), shards.identity)
    assert trained_on.overlap(named.training, *by_name)
    assert not trained_on.overlap(shared.training, *by_name)


@pytest.mark.parametrize("name", PACKAGED)
def test_the_card_of_a_packaged_model_is_one_that_the_hub_reads(name):
    model = load_model(name)
    assert for_sharing(model) is model
    card = huggingface_hub.ModelCard(model_card(model).decode())
    assert (card.data.library_name, card.data.license) == ("fpvit", "apache-2.0")
    assert f"| 0.001 | {model.calibration.thresholds['embedding']['0.001']:.3f} |" in card.text


def test_a_run_can_start_from_a_bundle_on_the_hub(served, run, shards):
    served.upload(run / "model")
    architecture = from_training_config(fpvit.load_config("tiny", SMALL_RUN).model)
    weights, before = initial_weights(NAME, architecture, shards.settings, "data")
    np.testing.assert_equal(weights, initial_weights(run, architecture, shards.settings, "")[0])
    assert before["data_identity"] == shards.identity


@pytest.mark.slow
def test_an_exported_bundle_is_uploaded_as_it_is(served, run, tmp_path):
    bundle = fpvit.export(tmp_path / "bundle", run, format="bundle")
    card, identity = huggingface_hub.ModelCard.load(bundle / "README.md"), load_model(run).identity
    assert card.data.license is None and identity.digest in card.text
    assert not any(str(run.parent).encode() in file.read_bytes() for file in bundle.iterdir())
    assert fpvit.check(bundle)
    served.upload(bundle)
    assert load_model(NAME).identity == identity
    assert load_model(NAME).training["data"] in ("synthetic", "unnamed prints")
    assert not load_model(NAME).training["trained_on"][0]["subject_hashes"]
