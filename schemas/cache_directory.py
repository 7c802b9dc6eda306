"""The user's cache directory, for downloaded programs and compiled kernels."""

import os
from pathlib import Path


def get_cache_path(name: str) -> Path:
    """Return the path of the cache's entry `name`, which need not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "curbcast" / name
