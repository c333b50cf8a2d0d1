"""An xpk that runs a workload's container here, once. Flags and layers follow xpk 1.16.0."""

import argparse
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

root = Path(os.environ["FAKES"])
with (root / "calls").open("a") as calls:
    print(json.dumps(["xpk", *sys.argv[1:]]), file=calls)

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("group", choices=["workload"])
parser.add_argument("verb", choices=["create"])
for flag in ("--workload", "--cluster", "--tpu-type", "--command"):
    parser.add_argument(flag, required=True)
for flag in ("--zone", "--project", "--docker-image", "--storage"):
    parser.add_argument(flag)
for flag in ("--max-restarts", "--termination-grace-period-seconds"):
    parser.add_argument(flag, type=int)
options = parser.parse_args()

# The command is pasted into an indented YAML block, and runs in a subshell that gets SIGTERM.
block = f"    ({options.command}) &\n    echo $! > pid\n    wait $!"
if not all(line.startswith("    ") and line.isprintable() for line in block.splitlines()):
    sys.exit("error converting YAML to JSON")
# Kubernetes puts in the container's variables, and halves $$.
script = re.sub(
    r"\$\$|\$\((\w+)\)",
    lambda found: os.environ.get(found[1], found[0]) if found[1] else "$",
    textwrap.dedent(block),
)
(root / "container").mkdir()
subprocess.run(["bash", "-c", script], cwd=root / "container")
