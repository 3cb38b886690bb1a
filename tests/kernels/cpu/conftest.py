import shutil

import pytest

from tomlm.kernels.cpu import available_kernels


@pytest.fixture(scope="session")
def builds():
    """The best build for this CPU and the portable one, under bfloat16."""
    found = [available_kernels("bfloat16", portable) for portable in (False, True)]
    if None in found and not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    assert None not in found, "the C++ kernels were not built: reinstall tomlm"
    return found
