"""Builds the gcloud commands for one TPU, and interprets their answers.

Flags, states and exit statuses follow the source of Google Cloud CLI 588.0.0, which was not run.
"""

import dataclasses
import enum
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.launch import shell
from fpvit.launch.accelerators import GENERATIONS, accelerator

log = logging.getLogger(__name__)

WORKER_FILE = "fpvit_worker.py"


class Phase(enum.Enum):
    """Sums up Google's many states of a TPU by what a launch can do with it."""

    ABSENT = enum.auto()
    COMING = enum.auto()
    READY = enum.auto()
    PREEMPTED = enum.auto()
    UNUSABLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Request:
    """Describes the TPU to create."""

    accelerator_type: str
    runtime_version: str | None = None
    spot: bool = False
    extra: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class State:
    """Holds what one look at a TPU and its queued resource showed."""

    phase: Phase
    words: str = ""  # This is the state in Google's own words.
    queued_resource: str | None = None
    accelerator_type: str = ""
    spot: bool = False
    workers: int = 0
    changing: bool = False  # A queued resource cannot be deleted while it changes.


class Gcloud:
    """Builds the command lines for the TPU of one name, zone and project. It runs none."""

    def __init__(self, name: str, zone: str, project: str | None) -> None:
        shell.require_name("--name", name)
        self.name, self.zone, self.place = name, zone, shell.place_flags(zone, project)

    def listings(self) -> list[list[str]]:
        """Returns the commands that list the zone's queued resources and its TPUs.

        Unlike `describe`, `list` tells a TPU that is absent from a call that failed.
        """
        return [self._line(g, "list", "--format=json") for g in ("queued-resources", "tpu-vm")]

    def offers(self) -> list[str]:
        """Returns the command that lists the TPU types of the zone."""
        return self._line("tpu-vm", "accelerator-types", "list", "--format=json")

    def creations(self, request: Request) -> list[list[str]]:
        """Returns the commands that request the TPU. Each is tried only if the one before fails.

        The first asks for Autocheckpoint, with which Google sends SIGTERM before maintenance. That
        is a preview, which only gcloud's alpha component offers, so the second goes without it.
        """
        kind = accelerator(request.accelerator_type)
        usual_version = kind.listed and kind.listed.runtime_version
        if not (version := request.runtime_version or usual_version):
            if kind.listed:
                raise InputError(f"Only GKE has {kind.generation}. Use 'fpvit launch gke'.")
            raise InputError(
                f"There is no TPU generation {kind.generation} in fpvit's table. Choose from "
                f"{', '.join(GENERATIONS)}. For a newer one, give --runtime-version and "
                "--allow-unlisted."
            )
        if "x" in kind.shape:
            raise InputError(f"gcloud calls {kind} {kind.generation}-{kind.size}. Give that name.")
        flags = [f"--node-id={self.name}", f"--accelerator-type={kind}"]
        flags += [f"--runtime-version={version}", *["--spot"] * request.spot, *request.extra]
        plain = self._line("queued-resources", "create", self.name, *flags)
        if not usual_version:
            return [plain]
        return [["gcloud", "alpha", *plain[1:], "--autocheckpoint-enabled"], plain]

    def delete(self, queued_resource: str | None) -> list[str]:
        """Returns the command that deletes the TPU, through its queued resource if it has one."""
        if queued_resource:
            return self._line("queued-resources", "delete", queued_resource, "--force")
        return self._line("tpu-vm", "delete", self.name)

    def copy(self, files: Sequence[str]) -> list[str]:
        """Returns the command that copies files to the home folder of every worker."""
        return self._line("tpu-vm", "scp", *files, f"{self.name}:", "--worker=all")

    def ask(self, *words: str, worker: str = "all") -> list[str]:
        """Returns the command that runs an action of `fpvit.launch.worker` on the workers."""
        line = shell.join(["python3", WORKER_FILE, *words])
        return self._line("tpu-vm", "ssh", self.name, f"--worker={worker}", f"--command={line}")

    def state(self, requests: list[dict[str, Any]], nodes: list[dict[str, Any]]) -> State:
        """Works out the TPU's state from the answers to `listings`."""
        node = next((node for node in nodes if _short(node) == self.name), {})
        # A queued resource that holds other TPUs too is not ours: deleting it would delete them.
        own = (r for r in requests if [s.get("nodeId") for s in _specs(r)] == [self.name])
        request = next(own, {})
        if not node and not request:
            return State(Phase.ABSENT)
        status = request.get("state", {})
        queue, machine = status.get("state"), node.get("state")
        if machine == "READY" and node.get("health") == "UNHEALTHY_MAINTENANCE":
            machine = "UNHEALTHY_MAINTENANCE"
        reason = status.get("failedData", {}).get("error", {}).get("message")
        scheduling = node.get("schedulingConfig", {})
        networks = len(node.get("networkConfigs", [])) or 1
        return State(
            _phase(queue, machine, status.get("stateInitiator") == "USER"),
            words=", ".join(filter(None, [queue, machine, reason])),
            queued_resource=_short(request) if request else None,
            accelerator_type=(node or _specs(request)[0]["node"]).get("acceleratorType", ""),
            spot="spot" in request or any(map(scheduling.get, ("spot", "preemptible"))),
            workers=len(node.get("networkEndpoints", [])) // networks,
            changing=queue in ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING"),
        )

    def _line(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self.place, "--quiet"]


def list_objects(url: str) -> list[str]:
    """Returns the command that lists a bucket's folder."""
    return ["gcloud", "storage", "ls", url]


def print_object(url: str) -> list[str]:
    """Returns the command that prints an object of a bucket."""
    return ["gcloud", "storage", "cat", url]


def is_pattern(url: str) -> bool:
    """Says whether gcloud would take a bucket's URL for a pattern, and not for one name."""
    return bool(set(url) & set("*?[#"))


def read_object(url: str) -> bytes | None:
    """Reads a small text object of a bucket. Raises FileNotFoundError if there is none.

    Any other failure gives None, because the workers may have access that the user lacks.
    """
    if is_pattern(url) or not shutil.which("gcloud"):
        return None
    done = shell.capture(print_object(url), 120)
    if not done.returncode:
        return done.stdout.encode()
    if re.search(r"matched no objects|not found: 404", done.stderr):
        raise FileNotFoundError(url)
    log.warning("gcloud could not read %s: %s", url, shell.complaint(done))
    return None


def require_key_in_agent() -> None:
    """Refuses an ssh-agent that has keys but not gcloud's, as gcloud would on many workers."""
    if not shutil.which("ssh-add") or (keys := shell.capture(["ssh-add", "-L"], 30)).returncode:
        return
    key = "~/.ssh/google_compute_engine"
    public = Path(f"{key}.pub").expanduser()
    if not public.exists():
        remedy = f"ssh-keygen -t rsa -f {key} && ssh-add {key}"
    elif " ".join(public.read_text().split()[:2]) not in keys.stdout:
        remedy = f"ssh-add {key}"
    else:
        return
    raise InputError(f"gcloud needs its key in ssh-agent to reach all workers. Run: {remedy}")


def _phase(queue: str | None, machine: str | None, by_user: bool) -> Phase:
    suspended = queue in ("SUSPENDING", "SUSPENDED")
    if queue in ("FAILED", "DELETING") or (suspended and by_user):
        return Phase.UNUSABLE
    if suspended or machine in ("PREEMPTED", "TERMINATED"):
        return Phase.PREEMPTED
    if machine in ("STOPPED", "STOPPING", "HIDDEN"):
        return Phase.UNUSABLE
    # A preempted TPU can be DELETING before its queued resource says who did that.
    return Phase.READY if machine == "READY" and queue in ("ACTIVE", None) else Phase.COMING


def _specs(request: dict[str, Any]) -> list[dict[str, Any]]:
    return request.get("tpu", {}).get("nodeSpec", [])


def _short(resource: dict[str, Any]) -> str:
    return resource["name"].rpartition("/")[2]
