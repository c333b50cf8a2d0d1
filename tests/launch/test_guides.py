import re
import shlex
from pathlib import Path
from string import Template

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def launches(guide):
    """The words after each `fpvit launch` in the guide's code, with its variables put in."""
    code = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).replace("\\\n", "")
    variables = {}
    for line in code.splitlines():
        if re.match(r"[A-Z]+=", line) and "$(" not in line:
            for word in shlex.split(line, comments=True):
                name, _, value = word.partition("=")
                variables[name] = Template(value).safe_substitute(variables)
        elif line.startswith("fpvit launch "):
            yield shlex.split(Template(line).substitute(variables), comments=True)[2:]


@pytest.mark.parametrize("route", ["tpu-vm", "gke", "slurm"])
def test_a_guides_launches_are_accepted_and_it_has_every_flag(fakes, route):
    guide = (DOCS / f"{route}.md").read_text()
    for folder in ("my_prints", "shards"):
        Path(folder).mkdir()
    lines = list(launches(guide))
    assert lines and {words[0] for words in lines} == {route}
    for words in lines:
        assert fakes.launch(route, "--dry-run", *words[1:]).out
    assert not fakes.calls()

    flags = re.findall(r"^  (--[-a-z]+)", fakes.launch(route, "--help").out, re.MULTILINE)
    table = " ".join(re.findall(r"^\| (`--.*?) \|", guide, re.MULTILINE))
    assert {*flags} == {*re.findall(r"`(--[-a-z]+)", table)}
