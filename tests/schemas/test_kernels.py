import os
import subprocess
import sys

import numpy as np
import pytest

from curbcast.schemas.kernels import Float64Array, kernel

KERNEL_SOURCE = """
import numpy as np
from curbcast.schemas.kernels import Float64Array, kernel
from scaling import scale_value

@kernel
def scale_first(values: Float64Array) -> float:
    return scale_value(values[0])

print(scale_first(np.ones(1)))
"""


def run_kernel(directory, factor, cache_directory):
    (directory / "main.py").write_text(KERNEL_SOURCE)
    (directory / "scaling.py").write_text(f"FACTOR = {factor}\ndef scale_value(value):\n    return FACTOR * value\n")
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    return float(subprocess.check_output([sys.executable, directory / "main.py"], env=environment))


def test_cached_kernel_follows_a_constant_in_another_file(tmp_path):
    assert run_kernel(tmp_path, 2, tmp_path / "cache") == 2
    assert len(list(tmp_path.glob("cache/**/*.nbc"))) == 1
    assert run_kernel(tmp_path, 3, tmp_path / "cache") == 3


def test_kernel_runs_without_a_writable_cache(tmp_path):
    assert run_kernel(tmp_path, 2, tmp_path / "main.py" / "cache") == 2


def test_kernel_checks_types_and_indexes():
    @kernel
    def get_value(values: Float64Array, index: int) -> float:
        return values[index]

    assert get_value(np.array([1.0, 2.0]), 1) == 2
    with pytest.raises(IndexError):
        get_value(np.ones(2), 2)
    read_only = np.frombuffer(bytes(16))
    for values in (np.ones(2, np.float32), np.ones(2, np.int64), np.ones((2, 2)), np.ones(4)[::2], read_only, [1.0]):
        with pytest.raises(TypeError, match="not the expected array"):
            get_value(values, 0)
    with pytest.raises(TypeError):
        get_value(np.ones(2), None)


def test_many_kernels_are_compiled_by_child_processes(tmp_path):
    functions = "".join(f"@kernel\ndef add_{n}(value: int) -> int:\n    return value + {n}\n" for n in range(3))
    (tmp_path / "adders.py").write_text(f"from curbcast.schemas.kernels import kernel, load_kernels\n{functions}")
    script = "import sys, adders; adders.load_kernels(); print(adders.add_2(1), 'numba.np.linalg' in sys.modules)"
    (tmp_path / "main.py").write_text(script)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, tmp_path / "main.py"], env=environment) == b"3 False\n"


def test_installation_compiles_every_kernel_of_the_engine():
    script = """
from curbcast.operations.compile_kernels import import_kernel_modules
from curbcast.schemas import kernels, settings

import_kernel_modules()
kernel_count = len(kernels._unloaded_kernels)
kernels.load_kernels = lambda: None
from curbcast.streams.engine import Engine

Engine(settings.Settings()).register_disabled_tasks()
assert len(kernels._unloaded_kernels) == kernel_count > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
