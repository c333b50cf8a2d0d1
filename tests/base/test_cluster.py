"""Joining a job. JAX's own joining is mocked, since detection would ask a cloud."""

import re
import signal
import socket
from pathlib import Path

import jax
import pytest

from fpvit.cli.main import main


@pytest.fixture
def embed(prints, run, tmp_path, monkeypatch, capsys):
    calls = []

    def start(*more, status=2, fault=None):
        def initialize(**arguments):
            calls.append(arguments)
            if fault:
                raise fault

        monkeypatch.setattr(jax.distributed, "initialize", initialize)
        line = ["embed", prints / "000001_1.png", "--model", run, "--out", tmp_path / "out.npz"]
        assert main([*map(str, [*line, *more])]) == status
        assert (tmp_path / "out.npz").exists() == (status == 0)
        return capsys.readouterr().err

    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    before, start.calls = signal.getsignal(signal.SIGTERM), calls
    yield start
    assert signal.getsignal(signal.SIGTERM) == before


def test_distributed_leaves_the_place_to_jaxs_detection(embed):
    embed("--distributed", "--peer-timeout=100", status=0)
    assert embed.calls == [{"initialization_timeout": 160, "heartbeat_timeout_seconds": 260}]


def test_nothing_is_joined_unasked(embed):
    embed(status=0)
    assert not embed.calls


def test_no_cluster_is_found(embed):
    fault = ValueError("coordinator_address should be defined.")
    assert "Leave it out on one host" in embed("--distributed", fault=fault)


def test_a_given_place_turns_detection_off(embed):
    place = ["--coordinator=127.0.0.1:1", "--num-processes=2", "--process-id=1"]
    embed("--distributed", *place, status=0)
    (call,) = embed.calls
    assert (call["cluster_detection_method"], call["process_id"]) == ("deactivate", 1)
    assert call["coordinator_address"] == call["coordinator_bind_address"] == "127.0.0.1:1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--coordinator 127.0.0.1:{port}", "go together"),
        ("--coordinator 127.0.0.1 --num-processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:{port} --num-processes 2 --process-id 2", "counts from 0"),
        ("--coordinator 127.0.0.1:{port} --num-processes 2 --process-id 0", "cannot listen on"),
        ("--local-device-ids 0", "needs --coordinator or --distributed"),
        ("--distributed --local-device-ids 0-3", "must be numbers"),
        ("--distributed --peer-timeout 1", "at least 5"),
    ],
)
def test_a_mistake_is_found_before_joining(embed, line, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert message in embed(*line.format(port=taken.getsockname()[1]).split())
    assert not embed.calls


def test_a_process_can_be_given_its_gpus(embed):
    embed("--distributed", "--local-device-ids=2,3", status=0)
    assert embed.calls[0]["local_device_ids"] == [2, 3]


def test_no_source_file_imports_the_private_parts_of_jax_or_orbax():
    root = Path(__file__).parents[2]
    files = [
        file for name in ("fpvit", "configs", "data_prep") for file in (root / name).rglob("*.py")
    ]
    private = re.compile(r"^\s*(from|import) (jax|jaxlib|orbax)\b.*[. ]_[a-z]", re.MULTILINE)
    assert len(files) > 100
    assert [file.name for file in files if private.search(file.read_text())] == []
