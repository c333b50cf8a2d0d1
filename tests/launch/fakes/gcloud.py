"""A gcloud with one TPU, whose workers are folders and whose ssh is a local shell.

Its flags, JSON and exit statuses follow the source of Google Cloud CLI 588.0.0. It refuses all
other flags. $FAKES/cloud.json holds the TPU, and what the test has arranged.

Most tests call `main` in their own process, which spares starting a Python for each call.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT, cloud = None, {}  # Each call of `main` reads these anew.
PLACE = "projects/p/locations/z"
OFFERS = {
    "us-central2-b": ["v4-8", "v4-16", "v4-32"],
    "us-east5-b": ["v6e-8", "v6e-16", "v6e-32"],
    "us-new9-a": ["v6e-16", "v9-16"],
}


def parse(verb, words, alpha):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    add("--zone", required=True)
    add("--project")
    add("--quiet", action="store_true", required=True)  # Or the real one would prompt.
    if verb.endswith("list"):
        add("--format", choices=["json"], required=True)
    elif verb == "tpu-vm scp":
        add("sources", nargs="+")
        add("destination")
    else:
        add("name")
    if verb == "queued-resources create":
        for flag in ("--node-id", "--accelerator-type", "--runtime-version"):
            add(flag, required=True)
        add("--spot", action="store_true")
        add("--reserved", action="store_true")
        if alpha:
            add("--autocheckpoint-enabled", action="store_true")
    if verb == "queued-resources delete":
        add("--force", action="store_true")
    if verb in ("tpu-vm ssh", "tpu-vm scp"):
        add("--worker", default="0")
    if verb == "tpu-vm ssh":
        add("--command", required=True)
    return parser.parse_args(words)


def save():
    (ROOT / "cloud.new").write_text(json.dumps(cloud))
    (ROOT / "cloud.new").replace(ROOT / "cloud.json")


def list_requests(_):
    tpu = cloud["tpu"]
    if tpu and tpu.get("next"):
        tpu |= tpu["next"].pop(0)
        save()
    if not tpu or not tpu["queue"]:
        return print("[]")
    request = {
        "name": f"{PLACE}/queuedResources/{tpu['request']}",
        "state": {"state": tpu["queue"], "stateInitiator": tpu.get("by", "SERVICE")},
        "tpu": {"nodeSpec": [{"nodeId": tpu["name"], "node": {"acceleratorType": tpu["type"]}}]},
    }
    print(json.dumps([request | ({"spot": {}} if tpu["spot"] else {})]))


def list_nodes(_):
    nodes = [{"name": f"{PLACE}/nodes/someone-elses", "state": "READY"}]
    if (tpu := cloud["tpu"]) and tpu["node"]:
        facts = {"name": f"{PLACE}/nodes/{tpu['name']}", "state": tpu["node"]}
        facts["health"] = tpu.get("health", "HEALTHY")
        endpoints = [{"port": 8470}] * cloud["workers"]
        nodes.append(facts | {"acceleratorType": tpu["type"], "networkEndpoints": endpoints})
    print(json.dumps(nodes))


def list_types(options):
    if options.zone not in OFFERS:
        sys.exit(f"ERROR: PERMISSION_DENIED: Location {options.zone} is not found")
    kinds = OFFERS[options.zone]
    print(
        json.dumps([{"name": f"{PLACE}/acceleratorTypes/{kind}", "type": kind} for kind in kinds])
    )


def cat(url):
    """Shards are everywhere, except where the URL says otherwise."""
    file = ROOT / url.rpartition("/")[2]
    if "missing" in url or "images" in url or not file.exists():
        return f"ERROR: The following URLs matched no objects or files:\n{url}"
    if "private" in url:
        return "ERROR: HTTPError 403: Permission 'storage.objects.get' denied."
    return print(file.read_text())


def create(options):
    if cloud["tpu"]:
        sys.exit("ERROR: ALREADY_EXISTS")
    cloud["tpu"] = {
        "request": options.name,
        "name": options.node_id,
        "type": options.accelerator_type,
        "spot": options.spot,
        "autocheckpoint": getattr(options, "autocheckpoint_enabled", False),
        "queue": "ACCEPTED",
        "node": None,
        "next": [{"queue": "WAITING_FOR_RESOURCES"}, {"queue": "ACTIVE", "node": "READY"}],
    }
    save()


def delete(options):
    tpu, queued = cloud["tpu"], hasattr(options, "force")
    if not tpu or options.name != tpu["request" if queued else "name"]:
        sys.exit("ERROR: NOT_FOUND")
    if queued != bool(tpu["queue"]) or tpu["queue"] in ("SUSPENDING", "PROVISIONING"):
        sys.exit("ERROR: FAILED_PRECONDITION")
    if queued and tpu["node"] and not options.force:
        sys.exit("ERROR: FAILED_PRECONDITION")
    cloud["tpu"] = None
    save()
    shutil.rmtree(ROOT / "workers", ignore_errors=True)


def homes(name, worker):
    if not (tpu := cloud["tpu"]) or tpu["name"] != name or tpu["node"] != "READY":
        sys.exit("ERROR: This TPU cannot be used.")
    for number in range(cloud["workers"]) if worker == "all" else [int(worker)]:
        (home := ROOT / "workers" / str(number)).mkdir(parents=True, exist_ok=True)
        yield home


def scp(options):
    for home in homes(options.destination.removesuffix(":"), options.worker):
        for source in options.sources:
            shutil.copy(source, home)


def ssh(options):
    shells = [
        subprocess.Popen(
            ["bash", "-c", options.command],
            cwd=home,
            env=os.environ | {"HOME": str(home), "WORKER": home.name},
            stdin=subprocess.DEVNULL,
            stdout=sys.stdout,
            stderr=sys.stderr,
            start_new_session=True,
        )
        for home in homes(options.name, options.worker)
    ]
    statuses = [shell.wait() for shell in shells]
    for shell in shells:  # As the end of a session does to whatever is not detached.
        try:
            os.killpg(shell.pid, signal.SIGHUP)
        except ProcessLookupError:
            continue
    return next(filter(None, statuses), 0)


VERBS = {
    "queued-resources list": list_requests,
    "queued-resources create": create,
    "queued-resources delete": delete,
    "tpu-vm list": list_nodes,
    "tpu-vm accelerator-types list": list_types,
    "tpu-vm delete": delete,
    "tpu-vm scp": scp,
    "tpu-vm ssh": ssh,
}


def main(words, caller):
    global ROOT, cloud
    ROOT = Path(os.environ["FAKES"])
    cloud = json.loads((ROOT / "cloud.json").read_text())
    with (ROOT / "calls").open("a") as calls:
        print(json.dumps(["gcloud", *words]), file=calls)
    if words[:2] == ["storage", "ls"] and len(words) == 3:
        return "ERROR: One or more URLs matched no objects." if "missing" in words[2] else 0
    if words[:2] == ["storage", "cat"] and len(words) == 3:
        return cat(words[2])
    if alpha := words[0] == "alpha":
        if not cloud.get("alpha", True):
            return "You do not currently have this command group installed."
        words = words[1:]
    assert words[:2] == ["compute", "tpus"], words
    end = 5 if words[3] == "accelerator-types" else 4
    verb = " ".join(words[2:end])
    options = parse(verb, words[end:], alpha)
    event = next((e for e in cloud["events"] if e["times"] and e["on"] in " ".join(words)), {})
    if event:
        event["times"] -= 1
        if "tpu" in event:
            cloud["tpu"] |= event["tpu"]
        save()
    if "signal" in event:
        os.kill(caller, event["signal"])
        return 1
    if event.get("fail") == "before":
        return "ERROR: The network is down."
    status = VERBS[verb](options)
    return 255 if event.get("fail") == "after" else status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], os.getppid()))
