"""The languages that kernels are written in, and what each needs of a machine."""

import functools
import importlib.metadata
import logging
from typing import ClassVar

import jax
from packaging.version import Version

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.machine import Machine

logger = logging.getLogger(__name__)


class Backend:
    """Plain XLA, which serves every machine. The others narrow it."""

    name: ClassVar[str] = "xla"

    def is_meant_for(self, machine: Machine) -> bool:
        """Whether going without it on this machine is a loss that a user should hear of."""
        return True

    def obstacle(self, machine: Machine) -> str | None:
        """Why none of its kernels can run on this machine, or None if they can."""
        return None

    def custom_calls(self) -> tuple[str, ...]:
        """The targets that its programs call, and that `jax.export` does not know to be stable."""
        return ()


class Cpp(Backend):
    name = "cpu"

    def is_meant_for(self, machine: Machine) -> bool:
        return machine.platform == "cpu"

    def obstacle(self, machine: Machine) -> str | None:
        if not self.is_meant_for(machine):
            return "the C++ kernels need a CPU"
        return None if _load_cpp(machine.cpu_build) else "the C++ kernels were not built"

    def custom_calls(self) -> tuple[str, ...]:
        return tuple(library.target(handler) for handler in library.HANDLERS)


class Mosaic(Backend):
    name = "mosaic"
    HOPPER = (9, 0)

    def is_meant_for(self, machine: Machine) -> bool:
        return machine.card is not None and machine.card.capability == self.HOPPER

    def obstacle(self, machine: Machine) -> str | None:
        if not self.is_meant_for(machine):
            return "the Mosaic kernels need a Hopper card"
        return _gpu_obstacle(machine)


class Triton(Backend):
    name = "triton"
    AMPERE = (8, 0)
    OLDEST_PACKAGES: ClassVar[dict[str, str]] = {"jax-triton": "0.4.1", "triton": "3.9"}

    def is_meant_for(self, machine: Machine) -> bool:
        return machine.card is not None

    def obstacle(self, machine: Machine) -> str | None:
        if machine.card is None:
            return "the Triton kernels need an NVIDIA GPU"
        if machine.card.capability < self.AMPERE:
            return f"the GPU kernels need sm_80 or later, and the {machine.card.device_kind} is {machine.card.sm}"
        if obstacle := _gpu_obstacle(machine):
            return obstacle
        for package, oldest in self.OLDEST_PACKAGES.items():
            installed = installed_version(package)
            if installed is None or Version(installed) < Version(oldest):
                found = "it is not installed" if installed is None else f"{installed} is installed"
                return f"the Triton kernels need {package} {oldest} or later, and {found} (install tomlm[cuda])"
        return _import_obstacle("jax_triton")

    def custom_calls(self) -> tuple[str, ...]:
        return ("triton_kernel_call_ffi",)


XLA, CPP, MOSAIC, TRITON = Backend(), Cpp(), Mosaic(), Triton()
FAST_BACKENDS = (CPP, MOSAIC, TRITON)


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpu_obstacle(machine: Machine) -> str | None:
    if machine.dtype != "bfloat16":
        return "the GPU kernels work in bfloat16"
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need jax 0.11.2 on Python 3.12, not jax {jax.__version__}"
    return None


@functools.cache
def _import_obstacle(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except (ImportError, AttributeError) as error:  # Packages whose versions don't go together raise either.
        return f"{module} can't be imported ({error})"
    return None


@functools.cache
def _load_cpp(build: str) -> bool:
    try:
        library.register(build)
    except (OSError, AttributeError) as error:  # A library built from older sources lacks some handler.
        logger.warning(
            "The C++ kernels are missing (%s), so the CPU runs on XLA, several times slower. "
            "Install GCC or Clang, then reinstall tomlm.",
            error,
        )
        return False
    return True
