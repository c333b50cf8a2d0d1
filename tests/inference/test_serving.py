"""Runs what docs/serving.md shows: the exported matcher, the page, FAISS and pgvector."""

import dataclasses
import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.inference import export_matcher
from fpvit.inference.decisions import threshold_at
from fpvit.inference.extraction import open_model
from fpvit.matching.matcher import Calibration
from tests.benchmarks import evidence, matcher_graph
from tests.benchmarks.matcher_graph import in_memory, resized
from tests.front_ends.support import on_paper
from tests.inference.pixel_programs import NO_NODE, NODE_MODULES, exported
from tests.support import ON_CPU, impression, run_command, save

DOCS = Path(__file__).parents[2] / "docs"
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0


def example(words):
    blocks = re.findall(r"```\w+\n(.*?)```", (DOCS / "serving.md").read_text(), re.S)
    (code,) = (block for block in blocks if words in block)
    return code


@pytest.fixture(scope="module")
def both(shared):
    return matcher_graph.Both(exported(shared).parent, "v2")


@pytest.fixture(scope="module")
def site(shared, tmp_path_factory):
    """A folder with both graphs, Node's packages and some prints, as the manual has them."""
    if not (NODE_MODULES / "onnxruntime-web").is_dir():
        pytest.skip(NO_NODE)
    folder = tmp_path_factory.mktemp("site")
    for file in (*exported(shared).parent.glob("*.onnx"), DOCS / "examples/compare.html"):
        shutil.copy(file, folder)
    (folder / "node_modules").symlink_to(NODE_MODULES)
    save(impression(0).image, folder / "one.png")
    save(impression(0, 2).image[20:], folder / "mate.png")
    save(impression(1).image, folder / "other.png")
    save(np.full((200, 200), 255, np.uint8), folder / "<b>blank.png")
    return folder


def assert_same_decisions(both, pairs):
    ours, theirs = both.decisions(pairs)
    np.testing.assert_array_equal(theirs["match"], ours["match"])
    for name in ("score", "threshold"):
        np.testing.assert_allclose(theirs[name], ours[name], atol=1e-3)
    return ours


@pytest.mark.slow
def test_the_matcher_allows_for_tips_traces_and_scales(both):
    one, mate, other = impression(4).image, impression(4, 2).image, impression(5).image
    images = one, other, mate[40:140, 70:290], resized(1, 1.6)(mate, None)
    beside = evidence.over_trace(one, other, 0.25, (0, 170))
    one, other, tip, long, beside = both.templates(in_memory([*images, beside]))
    pairs = [(one, other), (tip, one), (long, one), (one, long), (beside, other), (one, beside)]
    ours = assert_same_decisions(both, pairs)
    assert ours["match"].tolist() == [False, True, True, True, False, True]
    usual, raised, higher, _, undone, _ = ours["threshold"]
    assert raised > usual and higher == pytest.approx(1.15 * usual)
    assert undone > ours["score"][4] > 0.3


@pytest.mark.slow
def test_the_graphs_refuse_and_decide_on_the_real_faults_as_fpvit_does(both, real_data):
    sources = matcher_graph.faults(real_data)
    prints = dict(zip([one.name for one in sources], both.templates(sources), strict=True))
    differing = [name for name, (ours, row) in prints.items() if bool(ours) != row.any()]
    assert all(name.startswith("alpha/") and prints[name][0] for name in differing)
    folders = "fingertips", "fingertips_larger", "fragments", "sensor_window"
    names = [(f"{folder}/finger_a", f"{folder}/finger_b") for folder in folders]
    names += [("residue/stranger_over_residue", f"FVC2002_DB1_B/{id}_1") for id in (104, 107)]
    names += [("scale/500", "scale/700_says_nothing"), ("scale/stretched", "scale/stretched_mate")]
    names += [(f"refused/{id}", f"refused/{id}_mate") for id in ("thermal", "small_capacitive")]
    ours = assert_same_decisions(both, [(prints[a], prints[b]) for a, b in names])
    assert ours["match"].tolist() == [False] * 5 + [True] * 5


@pytest.mark.slow
def test_a_graph_gives_no_vector_where_embed_gives_none(both):
    first, second = (on_paper(impression(number).image) for number in (0, 1))
    images = {
        "several fingers": np.hstack([first[:, :290], second[:, 80:]]),
        "wrong resolution": resized(2, 2)(first[60:-60, 60:-60], None),
        "two fingers in one": evidence.over_trace(first, second, 0.25, (0, 170)),
    }
    for reason, image in images.items():
        (wanted,) = fpvit.load("v2", workers=1).stream(image)
        found = both.embedder({"image": image[None]})
        assert wanted.failure.startswith(reason)
        assert not found["embedding"].any() and not found["quality"].any()
        assert found["template"].any() == (reason == "two fingers in one")


@pytest.mark.slow
def test_only_a_known_rate_and_the_models_own_templates_give_a_match(both, grey):
    ((template, row),) = both.templates(in_memory([grey]))
    assert row[0] == 1 and row[2] == pytest.approx(template.quality, abs=0.1)

    def decide(others, rates):
        first, far = np.stack([row] * len(rates)), np.float32(rates)
        return both.matcher({"first": first, "second": np.stack(others), "far": far})

    rates = [1e-6, 0.1, *10 ** np.random.default_rng(0).uniform(-6, -1, 3)]
    wanted = [threshold_at(both.model.calibration.thresholds["rerank"], far) for far in rates]
    np.testing.assert_allclose(decide([row] * 5, rates)["threshold"], wanted, atol=1e-5)
    found = decide([row] * 4, [0, 0.2, 1e-7, np.nan])
    assert np.isposinf(found["threshold"]).all() and not found["match"].any()
    later, foreign = row + np.eye(2, len(row), dtype=np.float32)
    found = decide([0 * row, later, foreign], [0.001] * 3)
    assert np.isneginf(found["score"]).all() and not found["match"].any()


@pytest.mark.slow
def test_stored_templates_keep_their_decisions(both):
    """These are a finger against its tip, and against a stranger beside its trace."""
    stored = np.load(Path(__file__).parents[1] / "stored/graph_templates_1.npz")
    found = both.matcher({name: stored[name] for name in ("first", "second", "far")})
    for name in ("match", "score", "threshold"):
        np.testing.assert_allclose(found[name], stored[name], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["match", "score", "threshold"])
def test_the_check_finds_a_matcher_that_disagrees(both, shared, name):
    golden = np.load(f"{exported(shared)}.golden.npz")
    templates = np.concatenate([golden["first"][:1], golden["second"][:4]])
    right = {key: golden[key] for key in ("match", "score", "threshold")}
    wrong = right | {name: right[name] + True if name == "match" else right[name] - 0.03}

    def check(outputs):
        runners = lambda _: {"template": templates}, lambda _: outputs
        return export_matcher.checked(both.model, *runners, golden["image"].shape[1:])[0]

    assert check(right)["self_check"]["pairs"] == 10
    with pytest.raises(fpvit.InputError, match="does not decide as fpvit does"):
        check(wrong)


def test_a_matcher_needs_pixels_and_thresholds():
    model = open_model("v2")
    with pytest.raises(fpvit.InputError, match="needs a graph that takes pixels"):
        export_matcher.require_matcher(model, "canvas")
    with pytest.raises(fpvit.InputError, match="fpvit calibrate"):
        bare = dataclasses.replace(model, calibration=Calibration())
        export_matcher.require_matcher(bare, "pixels")


@pytest.mark.slow
def test_the_node_program_decides_as_compare_does(site):
    (site / "compare.mjs").write_text(example("matcher.run"))
    run = functools.partial(subprocess.run, cwd=site, env=ON_CPU, capture_output=True, text=True)
    for name, is_match in (("mate.png", True), ("other.png", False)):
        done = run(["node", "compare.mjs", "one.png", name])
        wanted = fpvit.compare(site / "one.png", site / name, "v2")
        assert (done.returncode, done.stderr, wanted.match) == (0, "", is_match)
        wanted = {key: getattr(wanted, key) for key in ("score", "threshold", "match")}
        assert json.loads(done.stdout) == pytest.approx(wanted, abs=1e-3)
    done = run(["node", "compare.mjs", "one.png", "<b>blank.png"])
    assert done.returncode and not done.stdout and "blank.png cannot be used" in done.stderr


@pytest.fixture
def page(site):
    """The example in headless Chromium, once it has loaded from a server on loopback."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        playwright.sync_playwright() as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            browser = driver.chromium.launch(executable_path=chromium, args=quiet)
            page = browser.new_page()
            page.set_default_timeout(180_000)
            page.goto(f"http://127.0.0.1:{server.server_port}/compare.html")
            page.locator("output:not(:has-text('Loading'))").wait_for(state="attached")
            yield page
        finally:
            server.shutdown()


@pytest.mark.slow
def test_the_page_decides_as_compare_does_and_sends_nothing(page, site):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    assert page.locator("output").text_content() == ""

    def compare(first, second):
        page.get_by_label("First print").set_input_files(site / first)
        page.get_by_label("Second print").set_input_files(site / second)
        assert page.locator("output").text_content() == ""
        page.get_by_role("button", name="Compare").click()
        page.locator("fieldset:enabled").wait_for()
        return page.locator("output").text_content()

    def numbers(text):
        return list(map(float, re.findall(r"\d\.\d+", text)))

    assert compare("one.png", "<b>blank.png").startswith("<b>blank.png does not show one clear")
    assert compare("compare.html", "one.png").startswith("compare.html is not an image")
    save(np.zeros((40, 2600), np.uint8), site / "wide.png")
    assert compare("wide.png", "one.png").startswith("wide.png must have sides of")
    for name, verdict in (("other.png", "No match"), ("mate.png", "Match")):
        said, wanted = compare("one.png", name), fpvit.compare(site / "one.png", site / name, "v2")
        assert said.startswith(verdict)
        assert numbers(said) == pytest.approx([wanted.score, wanted.threshold], abs=1e-3)

    for name in ("one", "mate"):
        doubled = resized(2, 2)(np.asarray(Image.open(site / f"{name}.png")), None)
        Image.fromarray(doubled).convert("RGBA").save(site / f"{name}_1000.png")
    page.get_by_label("Resolution").fill("1000")
    said = compare("one_1000.png", "mate_1000.png")
    assert said.startswith("Match") and numbers(said)[0] == pytest.approx(wanted.score, abs=0.1)
    assert not requests


@pytest.fixture
def check_search(tmp_path, monkeypatch, capsys):
    """Runs a search of the manual on the files that its commands write, against NumPy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FPVIT_MODEL", "v2")
    for number, name in enumerate(["ann", "o'neil%s", "eve"]):
        save(impression(number).image, tmp_path / f"prints/{name}.png")
    save(impression(1, 2).image, tmp_path / "probe.png")
    for line in example("fpvit embed").splitlines():
        assert not run_command(*line.split()[1:], "--workers=1")[0]
    enrolled, probe = np.load("enrolled.npz"), np.load("probe.npz")["embeddings"][0]
    mate = enrolled["embeddings"][list(enrolled["names"]).index("o'neil%s")]

    def check(code):
        capsys.readouterr()
        exec(code, {})
        names, scores = zip(*map(str.split, capsys.readouterr().out.splitlines()), strict=True)
        assert names == ("o'neil%s", "o'neil%s")
        wanted = mate @ probe, np.where((mate > 0) == (probe > 0), 1, -1).mean()
        np.testing.assert_allclose(np.float32(scores), wanted, atol=1e-5)

    return check


@pytest.fixture
def postgres(monkeypatch):
    """Starts a server that listens only on a socket in a new folder."""
    for name in ("pgvector", "psycopg"):
        pytest.importorskip(name)
    if not (programs := os.environ.get("FPVIT_TEST_POSTGRES")):
        pytest.skip("needs PostgreSQL with pgvector: set FPVIT_TEST_POSTGRES to its bin folder")
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    user = "nobody" if IS_ROOT else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*words):
            line = [Path(programs) / "pg_ctl", "--silent", f"--pgdata={folder}/data", *words]
            subprocess.run(line, user=user, cwd=folder, check=True)

        pg_ctl("initdb", "--options=--username=tester --auth=trust --encoding=UTF8 --no-sync")
        pg_ctl("start", "--log=log", f"--options=-c listen_addresses= -k {folder}")
        try:
            for name, value in {"HOST": folder, "USER": "tester", "DATABASE": "postgres"}.items():
                monkeypatch.setenv(f"PG{name}", value)
            yield
        finally:
            pg_ctl("stop", "--mode=immediate")


def test_vectors_and_codes_go_into_faiss(check_search):
    pytest.importorskip("faiss")
    check_search(example("import faiss"))


@pytest.mark.slow
def test_vectors_and_codes_go_into_pgvector(postgres, check_search):
    check_search(example("import psycopg"))
