"""With `pytest -p tests.arm.plugin --arm-builds FOLDER`, tests use the Arm kernels in that folder. See .ci/arm."""

from contextlib import ExitStack
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--arm-builds", type=Path, required=True, help="the folder with the libraries and the driver")


def pytest_sessionstart(session):
    from tests.arm.emulator import emulate  # Not before conftest.py has set JAX up.

    stack = ExitStack()
    session.config.add_cleanup(stack.close)
    emulate(session.config.getoption("--arm-builds"), stack)
