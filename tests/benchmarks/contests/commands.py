"""The whole process of `fpvit compare`, against that of release 0.1.0."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.prints import fvc_files, scratch
from tests.benchmarks.timing import Contest

ROOT, RELEASE = Path(__file__).resolve().parents[3], "d061068"


def cold_compare(scale, ceilings):
    """The release has only v1. Both have cached bytecode, and the release cached programs too."""
    release = scratch("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch("cache"))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    first, second = fvc_files()[len(fvc_files()) // 2 :][:2]

    def compare(folder, *flags):
        line = [sys.executable, "-m", "fpvit", "compare", first, second, "--json", *flags]
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=True)
        return json.loads(done.stdout)

    def check(ours, theirs, _):
        assert ours["match"] and theirs["match"]
        assert "quality" not in theirs, "the release must have run its own code"

    peers = {"fpvit 0.1.0": lambda: compare(release)}
    return Contest(1, "commands", lambda: compare(ROOT, "--model", "v2"), peers, check)
