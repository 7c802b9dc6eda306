"""Defines the peers, and creates a virtual environment for each.

The peers run the programs that release 0.1.0 has in `benchmarks/peers/programs`, with that release's decoding, feature
and scoring functions. So no change to the current code can slow a peer.
"""

import hashlib
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from curbcast.local import conda
from curbcast.local.process import get_cache_directory

_FAUST_REQUIREMENTS = ("faust-streaming==0.15.6", "aiokafka[lz4]", "uvloop")
_FLINK_KAFKA_CONNECTOR = "org.apache.flink:flink-sql-connector-kafka:5.1.0-2.3"
# A peer brings its own versions of these, or has no use for them.
_EXCLUDED_DEPENDENCIES = re.compile("aiokafka|confluent-kafka|fastapi|faust|py-rattler|uvicorn")
_INSTALL_TIMEOUT_S = 1200


@dataclass(frozen=True)
class Peer:
    """A stream processor whose program is the release's `benchmarks.peers.programs.{module}`.

    It gets the first `1 / event_count_divisor` of the events. Without `requirements`, it runs in this environment.
    `python_version` is set for a peer with no build for our interpreter: it is the newest version that the peer has.
    """

    title: str
    module: str
    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()
    event_count_divisor: int = 1
    jar: str | None = None
    python_version: str | None = None

    def ensure_interpreter(self, release_directory: Path) -> Path:
        """Returns the peer's interpreter. Its first use installs what the source in `release_directory` needs."""
        if not self.requirements:
            return Path(sys.executable)
        dependencies = tomllib.loads((release_directory / "pyproject.toml").read_text())["project"]["dependencies"]
        # Without our lower bounds, since a peer may need older versions, as PyFlink does of numpy.
        shared_packages = [line.partition(">")[0] for line in dependencies if not _EXCLUDED_DEPENDENCIES.match(line)]
        requirements = [*self.requirements, *shared_packages]
        interpreter = Path(sys.executable)
        if version := self.python_version:
            interpreter = conda.ensure_installed(f"python-{version}", f"python={version}") / "bin" / "python"
        digest = hashlib.sha256(repr((requirements, self.jar, version or sys.version)).encode()).hexdigest()[:12]
        directory = get_cache_directory("peers") / f"{self.module}-{digest}"
        python = directory / "bin" / "python"
        uv = [sys.executable, "-m", "uv", "--quiet"]
        if not (directory / "ready").exists():
            _run_installer(*uv, "venv", "--clear", "--python", interpreter, directory)
            _run_installer(*uv, "pip", "install", "--python", python, *requirements)
            if self.jar:
                _run_installer(
                    "mvn", "-q", "-B", "dependency:copy", f"-Dartifact={self.jar}", f"-DoutputDirectory={directory}"
                )
            (directory / "ready").touch()
        return python


_BYTEWAX = Peer("Bytewax 0.21", "on_bytewax", ("bytewax[kafka]==0.21.1",), python_version="3.12")

PEERS = {
    "bytewax": _BYTEWAX,
    "bytewax-two": replace(_BYTEWAX, title="Bytewax as two workers, in two processes", options=("two-processes",)),
    "bytewax-bare": replace(_BYTEWAX, title="Bytewax, with a custom batch source", options=("bare-source",)),
    "bytewax-engine": replace(_BYTEWAX, title="the engine of 0.1.0 in Bytewax", options=("engine",)),
    "quix": Peer("Quix Streams 3.28", "on_quix", ("quixstreams==3.28.2",), event_count_divisor=3),
    "pyflink": Peer(
        "PyFlink 2.4",
        "on_flink",
        ("apache-flink==2.4.0", "numpy>=2"),
        jar=_FLINK_KAFKA_CONNECTOR,
        python_version="3.13",
    ),
    "faust-take": Peer(
        "stock Faust 0.15, `take()` and a table", "on_faust", _FAUST_REQUIREMENTS, event_count_divisor=75
    ),
    "faust-each": Peer(
        "stock Faust 0.15, a Redis write for each event",
        "on_faust",
        _FAUST_REQUIREMENTS,
        options=("each",),
        event_count_divisor=75,
    ),
}
# These run programs of the current source tree.
FEAST_SERVER = Peer("Feast 0.69", "feast_server", ("feast[redis]==0.69.0", "uvicorn[standard]", "fastapi"))
FEAST_HISTORY = replace(FEAST_SERVER, module="feast_history", requirements=("feast[duckdb]==0.69.0",))


def _run_installer(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=_INSTALL_TIMEOUT_S)
