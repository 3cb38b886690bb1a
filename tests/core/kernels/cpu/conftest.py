import shutil

import pytest

from tomlm.core.kernels.cpu import available_kernels, library


@pytest.fixture(scope="session")
def builds():
    """Every build that this CPU runs, the fastest first, under bfloat16."""
    best = available_kernels("bfloat16")
    if best is None and not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    assert best, "the C++ kernels were not built: reinstall tomlm"
    return [available_kernels("bfloat16", build) for build in reversed(library.runnable_builds())]
