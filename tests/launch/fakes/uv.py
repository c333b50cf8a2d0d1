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
venv.add_argument("--allow-existing", action="store_true")
install = verbs.add_parser("pip", allow_abbrev=False)
install.add_argument("verb", choices=["install"])
install.add_argument("requirement")
install.add_argument("pins", nargs="*")
install.add_argument("--python", required=True)
install.add_argument("--reinstall-package")
options = parser.parse_args()

root = Path(os.environ["FAKES"])
if "path" in options:
    Path(options.path, "bin").mkdir(parents=True, exist_ok=True)
    sys.exit()
if "broken" in options.requirement:
    sys.exit("No solution found when resolving dependencies")
Path("installed").write_text(options.requirement)
if options.requirement.startswith("./"):
    with zipfile.ZipFile(options.requirement.removesuffix("[tpu]")) as wheel:
        if (root / "unpack").exists():
            wheel.extractall("site")
program = Path(options.python, "bin/fpvit")
program.write_text(f'#!/bin/bash\nsource "{root}/job"\n')
program.chmod(0o755)
