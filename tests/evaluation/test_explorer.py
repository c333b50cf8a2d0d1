"""Clicks through the explorer in headless Chromium, as a file and inside a notebook's frames."""

import csv
import dataclasses
import io
import itertools
import os
import re
import shutil
import stat

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.data_prep.layouts import list_prints
from fpvit.evaluation import explorer_page
from tests.support import run_command

pytestmark = pytest.mark.slow

SCRIPT = "<img src=x onerror=alert(1)>"
# Each of these prints gets a name, and each of these fingers a label, that is easy to mishandle.
NAMES = {"000001_1": SCRIPT, "000002_1": '=1+1,"x"', "000003_1": "</script><!--&amp;'é{{7}}.png"}
FINGERS = {"000001": "=SUM(A1)", "000002": "exclude", "000003": "<b>__proto__</b>"}
MISFILED, SHIFTED, BLANK = "000005_3", "000004_4", "blank"


@pytest.fixture(scope="module")
def manifest(prints, tmp_path_factory):
    """Eight fingers on two sensors, with a wrong label, a blank image and a turned print."""
    folder, rows = tmp_path_factory.mktemp("prints"), [("path", "finger", "sensor")]
    for file in sorted(prints.glob("*.png"))[:24]:
        name = f"{NAMES.get(file.stem, file.stem)}.png"
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(file, folder / name)
        finger = "000006" if file.stem == MISFILED else file.stem[:6]
        rows.append((name, FINGERS.get(finger, finger), SCRIPT if file.stem[-1] == "2" else "A"))
    turned = Image.open(prints / "000004_1.png").rotate(20, Image.Resampling.BICUBIC, fillcolor=255)
    turned.save(folder / f"{SHIFTED}.png", dpi=(500, 500))
    Image.new("L", (300, 300), 255).save(folder / f"{BLANK}.png")
    rows += [(f"{SHIFTED}.png", "000004", "A"), (f"{BLANK}.png", "000008", "A")]
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def explored(manifest, run):
    pytest.importorskip("plotly")
    return fpvit.explore(manifest, ["v2", run], pictures=True, workers=1)


@dataclasses.dataclass
class Pair:
    names: frozenset
    is_genuine: bool
    sensors: set
    quality: int
    scores: list  # This has one for each model.


@pytest.fixture(scope="module")
def pairs(manifest, run):
    """Scores every pair by the public interface, which shares no code with the page."""
    entries = list_prints(manifest, fpvit.ListingOptions()).entries
    given = [fpvit.Fingerprint(one.source.path, name=one.label.name) for one in entries]
    found = [fpvit.embed(given, model, workers=1) for model in ("v2", run)]
    vectors = [dict(zip(one.names, one.embeddings, strict=True)) for one in found]
    quality = dict(zip(found[0].names, found[0].quality, strict=True))
    return [
        Pair(
            frozenset((a.name, b.name)),
            a.finger == b.finger,
            {a.sensor, b.sensor},
            round(min(quality.get(a.name, 0), quality.get(b.name, 0))),
            [v[a.name] @ v[b.name] if {a.name, b.name} <= {*v} else -np.inf for v in vectors],
        )
        for a, b in itertools.combinations([one.label for one in entries], 2)
    ]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-sync"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)


class Explorer:
    """Opens a page, and fails at the end if it had an error, a dialog or a request."""

    def __init__(self, browser, file, depth=0):
        self.page, self.problems = browser.new_page(viewport={"width": 950, "height": 1100}), []
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", self.problems.append)
        self.page.on("dialog", self.problems.append)
        self.page.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        self.page.on(
            "request", lambda r: re.match("file:|data:|blob:", r.url) or self.problems.append(r)
        )
        self.page.goto(file.as_uri())
        self.frame, self.is_framed = self.page.main_frame, depth > 0
        for _ in range(depth):
            self.frame = self.frame.wait_for_selector("iframe").content_frame()
        self("#det .scatterlayer").wait_for()

    def __call__(self, selector):
        return self.frame.locator(selector)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.close()
        assert not self.problems

    def enter(self, selector, value):
        self(selector).fill(str(value))

    def choose(self, text):
        self("#lists button").filter(has_text=text).click()

    def listed(self):
        """Pages through the list, and returns the names of each pair."""
        names = self("#errors .names bdi").all_text_contents()
        while self("#next").is_enabled():
            self("#next").click()
            names += self("#errors .names bdi").all_text_contents()
        return [frozenset(names[i : i + 2]) for i in range(0, len(names), 2)]

    def counts(self):
        texts = (self(f"#{rate}-count").text_content() for rate in ("far", "frr"))
        return [int(text.split()[0].replace(",", "")) for text in texts]

    def show_on_map(self, name):
        self("#tabs [value=map]").click()
        self("#find").fill(name)


@pytest.fixture(scope="module", params=["file", "notebook"])
def opened(request, browser, explored, tmp_path_factory):
    """Colab puts a cell's output into a sandboxed frame. This one forbids downloads too."""
    file = tmp_path_factory.mktemp("page") / "page.html"
    if request.param == "file":
        explored.save(file)
    else:
        output = '<meta charset="utf-8">' + explored._repr_html_()
        file.with_name("output.html").write_text(output, encoding="utf-8")
        style = "width: 920px; height: 1050px; border: 0"
        file.write_text(f'<iframe sandbox="allow-scripts" src="output.html" style="{style}">')
    with Explorer(browser, file, depth=0 if request.param == "file" else 2) as explorer:
        yield explorer


@pytest.fixture
def page(opened):
    opened("#tabs [value=errors]").click()
    return opened


def errors(pairs, threshold, model=0):
    """Returns the false accepts and the false rejects."""
    wrong = [pair for pair in pairs if (pair.scores[model] >= threshold) != pair.is_genuine]
    return [[pair for pair in wrong if pair.is_genuine == kind] for kind in (False, True)]


def names_of(pairs):
    return {pair.names for pair in pairs}


def test_a_threshold_gives_the_rates_and_the_errors_worst_first(page, pairs):
    for threshold in (0.08, 0.6):
        page.enter("#threshold", threshold)
        accepts, rejects = errors(pairs, threshold)
        assert page.counts() == [len(accepts), len(rejects)]
        page.choose("False accepts")
        accepts.sort(key=lambda pair: -pair.scores[0])
        assert page.listed() == [pair.names for pair in accepts]
        page.choose("False rejects")
        assert set(page.listed()) == names_of(rejects)
    share = len(rejects) / sum(pair.is_genuine for pair in pairs)
    assert page("#frr").text_content() == f"{100 * share:.3g}%"


def test_the_threshold_follows_the_pointer_on_both_plots(page, pairs):
    def middle(selector):
        box = page(selector).first.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    page.enter("#threshold", 0.1)
    dot, line, counts = middle("#det .point"), middle("#scores .shapelayer path"), page.counts()
    mouse = page.page.mouse
    mouse.move(*line)
    mouse.down()
    mouse.move(line[0] + 60, line[1], steps=2)
    mouse.up()
    assert middle("#scores .shapelayer path")[0] == pytest.approx(line[0] + 60, abs=1.5)
    shown = float(page("#threshold").input_value())
    assert page.counts() == list(map(len, errors(pairs, shown))) != counts
    mouse.click(*dot)
    assert page.counts() == pytest.approx(counts, abs=1)


def test_the_filters(page, pairs):
    page.enter("#threshold", 0.08)
    page.choose("False accepts")
    accepts = errors(pairs, 0.08)[0]

    def lists_only(is_kept):
        kept = names_of(filter(is_kept, accepts))
        return 0 < len(kept) < len(accepts) and set(page.listed()) == kept

    page("#sensor").select_option(label=SCRIPT)
    assert lists_only(lambda pair: SCRIPT in pair.sensors)
    page("#sensor").select_option("across")
    assert lists_only(lambda pair: len(pair.sensors) == 2)
    page("#sensor").select_option("all")
    page("#name").fill("000007_")
    assert lists_only(lambda pair: any("000007_" in name for name in pair.names))
    page("#name").fill("")
    middle = int(np.mean([pair.quality for pair in accepts]))
    for field, is_kept in (("most", middle.__ge__), ("least", middle.__le__)):
        page(f"#{field}-quality").fill(str(middle))
        assert lists_only(lambda pair, is_kept=is_kept: is_kept(pair.quality))
        page(f"#{field}-quality").fill("")


def test_two_models_are_compared_at_one_false_accept_rate(page, pairs):
    page.enter("#threshold", 0.16)
    ours = names_of(itertools.chain(*errors(pairs, 0.16)))
    impostors = sorted((pair.scores[1] for pair in pairs if not pair.is_genuine), reverse=True)
    theirs = errors(pairs, np.nextafter(impostors[page.counts()[0]], np.float32(2)), model=1)
    page.choose("Only v2 right")
    assert set(page.listed()) == names_of(itertools.chain(*theirs)) - ours != set()
    assert page(".verdict b").all_text_contents()[0].startswith(" ✓")
    page.choose("Only run right")
    assert set(page.listed()) == ours - names_of(itertools.chain(*theirs))
    page("#models button").last.click()
    assert page.counts() == list(map(len, theirs))
    page("#models button").first.click()


def test_a_pair_opens_with_its_minutiae_its_overlap_and_each_models_heat(page):
    page.show_on_map(SHIFTED)
    assert page("#pair .name").all_text_contents() == [SHIFTED, "000004_1"]
    agreeing, *found = map(int, re.findall(r"\d+", page(".both > figcaption").text_content()))
    assert page(".both .link").count() == agreeing > min(found) / 2
    assert page(".both .minutia").count() == sum(found)
    share, degrees = map(int, re.findall(r"\d+", page(".overlap figcaption").text_content()))
    assert share > 90 and degrees == pytest.approx(20, abs=2)
    assert page(".heat b").all_text_contents() == ["Saliency", "Attention"]
    assert page(".heat .cells").count() == 4
    decoded = """async (images) => Promise.all(images.map(async (one) => {
        const image = Object.assign(new Image(), {src: one.getAttribute("href")});
        await image.decode();
        return image.width;
    }))"""
    assert page(".both image").evaluate_all(decoded) == [224, 224]


def test_a_print_that_failed_is_a_false_reject_with_its_reason(page, explored):
    page.choose("False rejects")
    page("#errors .item").filter(has_text=BLANK).last.click()
    assert explored.failed[BLANK] in page("#pair .about").last.text_content()


def test_the_map_names_a_print_and_lists_its_neighbours(page, pairs, explored):
    page("#tabs [value=map]").click()
    points = page("#map .trace").nth(1).locator(".point")
    boxes = [point.bounding_box() for point in points.all()]
    places = np.array(
        [(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes]
    )
    gaps = np.linalg.norm(places[:, None] - places, axis=-1) + np.diag([np.inf] * len(places))
    fingers = np.array(explored.fingers)
    assert np.mean(fingers[gaps.argmin(1)] == fingers) > 0.7

    page.page.mouse.move(*places[explored.names.index(SCRIPT)], steps=2)
    # Plotly throttles hovering, so a point on the way there can show its name first.
    page("#tooltip:visible b").filter(has_text=SCRIPT).wait_for(timeout=10_000)
    assert page("#tooltip:visible b").text_content() == SCRIPT
    page.page.mouse.down()
    page.page.mouse.up()
    page("#neighbours-of").filter(has_text=SCRIPT).wait_for()
    nearest = sorted((p for p in pairs if SCRIPT in p.names), key=lambda p: -p.scores[0])[:6]
    shown = page("#neighbours .names > bdi").all_text_contents()
    assert [{SCRIPT, name} for name in shown] == [pair.names for pair in nearest]
    assert page("img").count() == 0


def test_marks_become_errata_that_prepare_reads(page, manifest, tmp_path):
    wanted = dict(zip(NAMES.values(), [None, FINGERS["000001"], "exclude"], strict=True))
    for name, finger in wanted.items():
        page.show_on_map(name)
        assert page("#pair .name").first.text_content() == name
        label = f"It is finger {finger}" if finger else "Leave this print out"
        page("#pair select").first.select_option(label=label)
    page("#pair select").last.select_option("exclude")
    page("#tabs [value=labels]").click()
    page("#marks button").last.click()
    page("#suspects .item").filter(has_text=MISFILED).click()
    page("#suspects .agree").click()
    wanted[MISFILED] = "000005"

    errata = tmp_path / "errata.csv"
    if page.is_framed:
        page("#copy").click()
        page.page.evaluate("document.body.prepend(document.createElement('textarea'))")
        page.page.locator("textarea").press("ControlOrMeta+V")
        errata.write_text(page.page.locator("textarea").input_value(), encoding="utf-8")
    else:
        with page.page.expect_download() as download:
            page("#download").click()
        download.value.save_as(errata)
    cells = itertools.chain(*csv.reader(io.StringIO(errata.read_text(encoding="utf-8-sig"))))
    assert not any(cell.strip().startswith(("=", "+", "-", "@")) for cell in cells)
    options = fpvit.ListingOptions(errata=errata)
    shards = fpvit.prepare(manifest, tmp_path / "shards", options=options, workers=1)
    before = {
        e.label.name: e.label.finger for e in list_prints(manifest, fpvit.ListingOptions()).entries
    }
    after = {label.name: label.finger for label in shards.labels}
    assert after == {n: finger for n, finger in (before | wanted | {BLANK: None}).items() if finger}


def test_the_theme_follows_the_system_and_the_button(page):
    def is_dark():
        shade = page("body").evaluate("(body) => getComputedStyle(body).backgroundColor")
        return int(re.findall(r"\d+", shade)[0]) < 128

    assert not is_dark()
    page.page.emulate_media(color_scheme="dark")
    page("html.dark").wait_for()
    assert is_dark()
    page("#theme").click()
    assert not is_dark()


def test_the_command_writes_a_private_page_with_no_picture(
    browser, manifest, tmp_path, monkeypatch
):
    """This page also lists too few pairs, as that of a large set does, and has earlier errata."""
    pytest.importorskip("plotly")
    monkeypatch.setattr(explorer_page, "_LISTED", 5)
    out, errata = tmp_path / "page.html", tmp_path / "errata.csv"
    errata.write_text(f"name,finger\n{BLANK}.png,exclude\n{MISFILED},000005\n")
    line = ["explore", manifest, "--model", "v2", "--rerank", "--errata", errata, "--workers", 1]
    status, printed = run_command(*line, "--saliency", 2, "--out", out)
    assert status == 0 and "95% interval" in printed
    assert stat.S_IMODE(os.stat(out).st_mode) == 0o600
    assert "UklGR" not in out.read_text(encoding="utf-8")  # Each WebP file begins so in base64.
    with Explorer(browser, out) as page:
        page.enter("#threshold", -1)
        page.choose("False accepts")
        lacking = int(re.findall(r"\d+", page("#unlisted").text_content())[0])
        assert lacking + len(page.listed()) == page.counts()[0] == 25 * 24 // 2 - 7 * 3 - 6
        page.show_on_map(SHIFTED)
        assert page(".both image").count() == 0 and page(".both .link").count() > 10
        files = (manifest.with_name(f"{name}.png") for name in (SHIFTED, "000004_1"))
        shown = re.findall(r"\d\.\d+", page(".verdict").text_content())[0]
        assert float(shown) == pytest.approx(fpvit.compare(*files, "v2").score, abs=1e-3)
        page("#tabs [value=labels]").click()
        kept = page("#errata").input_value().split()
        assert kept == ["name,finger", f'"{MISFILED}","000005"', f'"{BLANK}","exclude"']


def test_a_page_replaces_only_a_page_of_the_same_data(explored, manifest, tmp_path):
    out = explored.save(tmp_path / "page.html")
    out.write_bytes(out.read_bytes()[:1000])
    assert explored.save(out).stat().st_size > 1000
    for other in (out, manifest, tmp_path):
        with pytest.raises(fpvit.InputError, match="Choose another --out"):
            fpvit.explore(manifest.parent, "v2", out=other)
    assert explorer_page.is_page_of(explorer_page.origin_of(manifest), out)


def test_pictures_shrink_until_the_page_is_within_its_limit(explored, monkeypatch):
    most = len(explored._repr_html_().encode()) - 250_000
    monkeypatch.setattr(explorer_page, "_MOST_BYTES", most)
    page = dataclasses.replace(explored.page).html
    assert len(explorer_page.framed(page).encode()) <= most
    assert page.count('"UklGR') == explored.page.html.count('"UklGR')
