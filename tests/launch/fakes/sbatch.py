"""An sbatch that runs the script at once. Its flags follow the manual of Slurm 22.05."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

root = Path(os.environ["FAKES"])
with (root / "calls").open("a") as calls:
    print(json.dumps(["sbatch", *sys.argv[1:]]), file=calls)

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--parsable", "--requeue", "--exclusive"):
    parser.add_argument(flag, action="store_true")
for flag in ("job-name", "time", "gres", "signal", "dependency", "output", "partition", "mem"):
    parser.add_argument(f"--{flag}")
for flag in ("--nodes", "--ntasks-per-node"):
    parser.add_argument(flag, type=int, default=1)
parser.add_argument("--cpus-per-task", default="")
parser.add_argument("--open-mode", choices=["append", "truncate"])
options = parser.parse_args()

script = sys.stdin.buffer.read()
if not script.startswith(b"#!"):
    sys.exit("sbatch: error: This does not look like a batch script.")
(root / "script").write_bytes(script)
env = {
    "SLURM_NTASKS": str(options.nodes * options.ntasks_per_node),
    "SLURM_JOB_CPUS_PER_NODE": "128(x2),48(x3),96",
    "SLURM_CPUS_PER_TASK": options.cpus_per_task,
}
with open(options.output.replace("%j", "42"), "a") as log:
    subprocess.run(["bash", root / "script"], env=os.environ | env, stdout=log)
print("42;cluster" if options.parsable else "Submitted batch job 42")
