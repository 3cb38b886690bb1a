import shutil

import pytest

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.interface import Kernels


@pytest.fixture(scope="session")
def builds():
    """Every build that this CPU runs, the fastest first, under bfloat16."""
    is_built = bool(Kernels("cpu", "bfloat16", only=None).backends)
    if not is_built and not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    assert is_built, "the C++ kernels were not built: reinstall tomlm"
    return [Kernels("cpu", "bfloat16", cpu_build=build, only=None) for build in reversed(library.runnable_builds())]
