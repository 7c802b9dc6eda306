"""`python -m curbcast.operations.compile_kernels` fills the kernel cache, so that no later command has to compile."""

import re
from importlib import import_module
from pathlib import Path

from curbcast import features, models
from curbcast.schemas.kernels import load_kernels

_KERNEL_DECLARATION = re.compile(r"^(@kernel$|\w+ = kernel\()", re.MULTILINE)


def import_kernel_modules() -> None:
    """Import each module that declares a kernel. Some of the others need optional dependencies."""
    for package in (features, models):
        package_path = Path(package.__path__[0])
        for path in sorted(package_path.rglob("*.py")):
            if _KERNEL_DECLARATION.search(path.read_text("utf-8")):
                import_module(".".join((package.__name__, *path.relative_to(package_path).with_suffix("").parts)))


if __name__ == "__main__":
    import_kernel_modules()
    load_kernels()
