"""Extracts release 0.1.0 from the git history, so that its worker can run next to the current one."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

from benchmarks.environment import PROJECT_ROOT, WorkerVersion
from curbcast.schemas.errors import CurbcastError

RELEASE_VERSION = "0.1.0"
_RELEASE_COMMIT = "1766d03"


@cache
def extract_release(parent_directory: Path) -> WorkerVersion:
    """Writes the release's source into a new directory in `parent_directory`, at the first call.

    Raises `CurbcastError` if the clone lacks the commit, or if an installed curbcast would shadow the extracted one.
    """
    archive = subprocess.run(["git", "-C", PROJECT_ROOT, "archive", _RELEASE_COMMIT], capture_output=True)
    if archive.returncode:
        raise CurbcastError(f"cannot read commit {_RELEASE_COMMIT} from the git history: {archive.stderr.decode()}")
    source_directory = parent_directory / f"release-{RELEASE_VERSION}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source_directory, filter="data")
    # Otherwise the release's first run would compile its lazily imported modules while it is timed.
    compileall.compile_dir(source_directory, quiet=1)
    imported_path = subprocess.check_output(
        [sys.executable, "-c", "import curbcast.streams; print(curbcast.streams.__file__, end='')"],
        cwd=parent_directory,
        env=os.environ | {"PYTHONPATH": str(source_directory)},
        text=True,
    )
    if not Path(imported_path).resolve().is_relative_to(source_directory.resolve()):
        raise CurbcastError(f"{imported_path} shadows the release in {source_directory}")
    return WorkerVersion(RELEASE_VERSION, source_directory, offsets_key="state:progress")
