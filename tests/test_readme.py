import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from curbcast.cli import build_parser
from tests.harness.deployment import REPOSITORY_ROOT, Deployment, wait_until

_, FIRST_EVENT_SCRIPT, _, HISTORY_SCRIPT = re.findall(
    r"```sh\n(.*?)```", Path(REPOSITORY_ROOT, "README.md").read_text(), re.DOTALL
)


def test_first_event_example_gets_a_promise(kafka, redis_url, prefix, tmp_path):
    script = FIRST_EVENT_SCRIPT.replace(".venv/bin", str(Path(sys.executable).parent))
    env = os.environ | {"CURBCAST_KAFKA": kafka, "CURBCAST_REDIS": redis_url, "CURBCAST_PREFIX": prefix}
    with Deployment(kafka, redis_url, prefix, tmp_path) as deployment:
        deployment.start_worker()
        deployment.wait_for_queries()
        result = subprocess.run(
            ["sh", "-ec", script], env=env, cwd=tmp_path, capture_output=True, timeout=120, check=True
        )
        printed_quote, printed_promise = result.stdout.splitlines()
        assert float(printed_quote) > 0
        promise = json.loads(printed_promise)
        assert promise["order_id"] == "my-order" and promise["low_s"] <= promise["eta_s"] <= promise["high_s"]
        wait_until(lambda: deployment.redis.exists(f"{prefix}:order:my-order"), 1)


def test_history_example_commands_parse():
    """`tests/commands/test_your_data_guide.py` runs equivalent commands end to end."""
    commands = [shlex.split(line)[1:] for line in HISTORY_SCRIPT.splitlines() if line.startswith("curbcast ")]
    assert [build_parser(arguments[0]).parse_args(arguments).models for arguments in commands] == ["trained"] * 3
