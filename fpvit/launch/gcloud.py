"""The gcloud commands for one TPU, and the meaning of their answers.

Flags, states and exit statuses follow the source of Google Cloud CLI 588.0.0, which was not run.
"""

import dataclasses
import enum
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.launch import shell
from fpvit.launch.accelerators import accelerator

WORKER_FILE = "fpvit_worker.py"


class Phase(enum.Enum):
    ABSENT = enum.auto()
    COMING = enum.auto()
    READY = enum.auto()
    PREEMPTED = enum.auto()
    UNUSABLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Request:
    """What to create."""

    accelerator_type: str
    runtime_version: str | None = None
    spot: bool = False
    extra: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class State:
    phase: Phase
    words: str = ""  # Google's own.
    queued_resource: str | None = None
    accelerator_type: str = ""
    spot: bool = False
    workers: int = 0
    changing: bool = False  # Such a queued resource cannot be deleted yet.


class Gcloud:
    def __init__(self, name: str, zone: str, project: str | None) -> None:
        shell.require_name("--name", name)
        self.name, self.place = name, shell.place_flags(zone, project)

    def listings(self) -> list[list[str]]:
        """Unlike `describe`, a list tells a TPU that is absent from a call that failed."""
        return [self._line(g, "list", "--format=json") for g in ("queued-resources", "tpu-vm")]

    def create(self, request: Request) -> list[str]:
        kind = request.accelerator_type
        if not (version := request.runtime_version or accelerator(kind).runtime_version):
            raise InputError(
                f"No TPU VM image is known for {kind}. Give --runtime-version, or use GKE."
            )
        flags = [f"--node-id={self.name}", f"--accelerator-type={kind}"]
        flags += [f"--runtime-version={version}", *["--spot"] * request.spot, *request.extra]
        return self._line("queued-resources", "create", self.name, *flags)

    def delete(self, queued_resource: str | None) -> list[str]:
        if queued_resource:
            return self._line("queued-resources", "delete", queued_resource, "--force")
        return self._line("tpu-vm", "delete", self.name)

    def copy(self, files: Sequence[str]) -> list[str]:
        return self._line("tpu-vm", "scp", *files, f"{self.name}:", "--worker=all")

    def ask(self, *words: str, worker: str = "all") -> list[str]:
        """Calls an action of `fpvit.launch.worker`."""
        line = shell.join(["python3", WORKER_FILE, *words])
        return self._line("tpu-vm", "ssh", self.name, f"--worker={worker}", f"--command={line}")

    def state(self, requests: list[dict[str, Any]], nodes: list[dict[str, Any]]) -> State:
        """From the answers to `listings`."""
        node = next((node for node in nodes if _short(node) == self.name), {})
        # Never one that holds other TPUs too, which deleting it would take along.
        own = (r for r in requests if [s.get("nodeId") for s in _specs(r)] == [self.name])
        request = next(own, {})
        if not node and not request:
            return State(Phase.ABSENT)
        status = request.get("state", {})
        queue, machine = status.get("state"), node.get("state")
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
    return ["gcloud", "storage", "ls", url]


def require_key_in_agent() -> None:
    """gcloud refuses to copy to many workers if ssh-agent has keys and not its own."""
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
