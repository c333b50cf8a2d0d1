import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest

from fpvit.base.hardware import tpu_slice, why_unlisted

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands(page):
    """Yields the words of each command in the page's code, with its variables put in."""
    code = "".join(re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)).replace("\\\n", "")
    variables = {}
    for line in map(str.strip, code.splitlines()):
        if re.match(r"[A-Z]+=", line) and "$(" not in line and "fpvit " not in line:
            for word in shlex.split(line, comments=True):
                name, _, value = word.partition("=")
                variables[name] = Template(value).safe_substitute(variables)
        elif found := re.search(r"(fpvit launch|xpk cluster create) .*", line):
            yield shlex.split(Template(found[0]).substitute(variables, PWD="."), comments=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(commands(page.read_text()))], ids=lambda page: page.name
)
def test_every_launch_in_the_manual_is_accepted(fakes, shards, page, monkeypatch):
    Path("my_config.py").write_text("def get_config(): return {}")
    Path("equinox-1.dist-info").mkdir()  # The manual names this library as an example.
    Path("equinox-1.dist-info/METADATA").write_text("Name: equinox\nVersion: 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    for words in commands(page.read_text()):
        if words[0] == "xpk":
            zone, kind = (words[words.index(flag) + 1] for flag in ("--zone", "--tpu-type"))
            assert why_unlisted(zone, tpu_slice(kind), on_gke=True) is None
        else:
            assert fakes.launch(words[2], "--dry-run", *words[3:]).out
            if words[-2:] == ["--out", "shards"]:  # A later launch trains on them.
                shutil.copytree(shards.path, "shards")
    assert not fakes.calls()


def test_the_readme_has_a_launch_to_check():
    assert ["fpvit", "launch", "tpu-vm"] in [words[:3] for words in commands(PAGES[0].read_text())]


@pytest.mark.parametrize("route", ["tpu-vm", "gke", "slurm"])
def test_the_guide_trains_the_recommended_recipe_on_each_route_and_has_every_flag(fakes, route):
    guide = (ROOT / "docs/pods.md").read_text()
    words = {word for line in commands(guide) if line[2] == route for word in line}
    assert {"synthesize", "vit_pod"} < words
    flags = re.findall(r"^  (--[-a-z]+)", fakes.launch(route, "--help").out, re.MULTILINE)
    rows = re.findall(rf"^\| (?:All|[^|]*{route}[^|]*) \| (`--.*?) \|", guide, re.MULTILINE)
    assert {*flags} == {*re.findall(r"`(--[-a-z]+)", " ".join(rows))}
