"""End-to-end tests of the demo. They avoid the default ports, which the developer's own servers may use."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from curbcast.demo import stack
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.local.process import LOOPBACK, ChildProcess, find_free_port
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import fetch_cluster_metadata


@contextmanager
def start_demo(directory, *options, env=None):
    """Yields the demo and its child processes once it has printed its addresses. On exit, asserts that all end."""
    env = os.environ | {"TMPDIR": str(directory)} | (env or {})
    command = [sys.executable, "-m", "curbcast", "demo", "--any-ports", *options]
    demo = ChildProcess("the demo", command, directory / "demo.log", env)
    try:
        demo.wait_until(lambda: " GET " in demo.log_path.read_text(), timeout_s=300)
        children = psutil.Process(demo.process.pid).children(recursive=True)
        yield demo, children
        demo.process.wait(300)
        deadline = time.monotonic() + 60
        while survivors := [child for child in children if is_alive(child)]:
            assert time.monotonic() < deadline, survivors
            time.sleep(0.05)
    finally:
        demo.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_printed_commands_return_the_order_eta_and_sigint_prints_the_summary(tmp_path):
    (tmp_path / "curbcast.toml").write_text('prefix = "mine"\nnot_a_setting = 1\n')
    with start_demo(tmp_path, env={"CURBCAST_PREDICT": "parking", "CURBCAST_TIMEZONE": "Asia/Tokyo"}) as (
        demo,
        children,
    ):
        demo.wait_until(lambda: all(f"\n{topic}" in demo.log_path.read_text() for topic in PREDICTION_TOPICS), 300)
        output = demo.log_path.read_text()
        publish_command, tail_command, get_command = output.split("\n\n")[3].replace("\\\n", "").splitlines()
        working_directory = tmp_path / "terminal"
        working_directory.mkdir()

        def run_in_shell(command):
            return subprocess.check_output(command, shell=True, cwd=working_directory, timeout=120)

        run_in_shell(publish_command)
        prediction = json.loads(run_in_shell(tail_command))
        assert (prediction["order_id"], prediction["kind"]) == ("my-order", "promise")
        assert prediction["model"] != "fallback" and 30 < prediction["eta_s"] < 7200
        demo.wait_until(lambda: b"my-order" in run_in_shell(get_command))
        with urllib.request.urlopen(re.search(r"Dashboard +(\S+)", output)[1] + "/api/order?id=my-order") as response:
            assert json.load(response)["promise"]["eta_s"] == prediction["eta_s"]

        processes = [psutil.Process(demo.process.pid), *children]
        sockets = [connection for process in processes for connection in process.net_connections()]
        listening_addresses = [connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN]
        assert listening_addresses == [LOOPBACK] * 4
        demo.process.send_signal(signal.SIGINT)
    summary = demo.log_path.read_text().partition("Summary")[2]
    assert demo.process.returncode == 0
    assert " 0 dead letters" in summary and summary.count("predictions by") == 5 and "fallback" not in summary
    assert not list(tmp_path.glob("curbcast-*"))


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_signal_leaves_no_child_process(tmp_path, signal_number, exit_status):
    with start_demo(tmp_path) as (demo, children):
        assert len(children) >= 3
        demo.process.send_signal(signal_number)
    assert demo.process.returncode == exit_status


def test_child_process_exit_stops_the_demo_and_is_reported(tmp_path):
    with start_demo(tmp_path, "--seconds", "600") as (demo, children):
        next(child for child in children if "worker" in child.cmdline()).kill()
    assert demo.process.returncode == 1
    assert "the worker ended" in demo.read_log_tail(30) and "Traceback" not in demo.log_path.read_text()


@pytest.mark.parametrize("occupied_port", [None, "REDIS_PORT", "KAFKA_PORT"])
def test_default_ports_are_used_only_if_all_are_free(monkeypatch, occupied_port):
    monkeypatch.setattr(stack.DemoStack, "_start_command", lambda *_: None)
    with ExitStack() as resources:
        for name in ("KAFKA_PORT", "REDIS_PORT", "DASHBOARD_PORT"):
            monkeypatch.setattr(stack, name, find_free_port())
        if occupied_port:
            resources.enter_context(socket.create_server((LOOPBACK, getattr(stack, occupied_port))))
        demo_stack = stack.DemoStack(resources, "curbcast", "60s", use_default_ports=True)
        assert (demo_stack.kafka_address == f"{LOOPBACK}:{stack.KAFKA_PORT}") == (occupied_port is None)
        assert (demo_stack.redis.port == stack.REDIS_PORT) == (occupied_port is None)
        assert fetch_cluster_metadata(Settings(kafka=demo_stack.kafka_address), timeout_s=60).brokers


def test_bundled_models_are_within_the_size_limit():
    sizes = [path.stat().st_size for path in DEMO_MODELS_DIRECTORY.rglob("*.onnx")]
    assert len(sizes) >= 4 and max(sizes) <= 3_000_000
