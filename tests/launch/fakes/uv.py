"""A uv that downloads nothing. It unpacks a wheel, and makes `fpvit` run $FAKES/job."""

import argparse
import os
import sys
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--quiet", action="store_true")
verbs = parser.add_subparsers(required=True)
venv = verbs.add_parser("venv", allow_abbrev=False)
venv.add_argument("path")
venv.add_argument("--python")
venv.add_argument("--no-project", action="store_true")
venv.add_argument("--clear", action="store_true")
venv.add_argument("--managed-python", action="store_true")
install = verbs.add_parser("pip", allow_abbrev=False)
install.add_argument("verb", choices=["install"])
install.add_argument("requirement")
install.add_argument("others", nargs="*")
install.add_argument("--constraint", type=Path)
install.add_argument("--no-deps", action="store_true")
install.add_argument("--python", required=True)
install.add_argument("--reinstall-package")
options = parser.parse_args()

root = Path(os.environ["FAKES"])
if "path" in options:
    Path(options.path, "bin").mkdir(parents=True, exist_ok=True)
    Path("python").write_text(options.python)
    sys.exit()
if "broken" in options.requirement:
    sys.exit("No solution found when resolving dependencies")
if options.no_deps:  # The package behind a URL has constraints if the test made some.
    if (root / "constraints.txt").exists():
        site = Path(options.python, f"lib/python{Path('python').read_text()}/site-packages/fpvit")
        site.mkdir(parents=True)
        (site / "constraints.txt").write_text((root / "constraints.txt").read_text())
    sys.exit()
Path("installed").write_text(" ".join([options.requirement, *options.others]))
Path("constrained").write_text(options.constraint.read_text())
if options.requirement.startswith("./"):
    with zipfile.ZipFile(options.requirement.removesuffix("[tpu]")) as wheel:
        if (root / "unpack").exists():
            wheel.extractall("site")
program = Path(options.python, "bin/fpvit")
program.write_text(f'#!/bin/bash\nsource "{root}/job"\n')
program.chmod(0o755)
