import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from tomlm.core.kernels import backends, cpu
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.cpu import library

# The kernel copies its 256 MiB of inputs, and there is room for only half of that.
SHORT_OF_MEMORY = """
import resource, jax, numpy as np, psutil
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels
kernels = Kernels("cpu", "float32", only=None)
x, matrix = jax.numpy.ones((2**14, 2**12)), kernels.tile(Matrix.plain(np.ones((16, 2**12), np.float32)))
linear = jax.jit(kernels.linear)
linear(x, matrix, 9).block_until_ready()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, resource.RLIM_INFINITY))
try:
    linear(x, matrix, 2**14).block_until_ready()
except (RuntimeError, ValueError) as error:
    print(error)
print(np.asarray(linear(x, matrix, 9))[8, 0])
"""


def test_with_no_library_the_cpu_runs_on_xla_and_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    monkeypatch.setattr(backends, "_load_cpp", backends._load_cpp.__wrapped__)
    monkeypatch.setattr(library, "register", library.register.__wrapped__)
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    assert choose_kernels("float32").name == "xla"
    assert "Install GCC or Clang" in caplog.text


def test_a_build_for_another_cpu_is_never_chosen(builds, monkeypatch, tmp_path):
    foreign = "avx2" if platform.machine() in ("aarch64", "arm64") else "dotprod"
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    (tmp_path / f"lib{foreign}.so").touch()
    with pytest.raises(FileNotFoundError, match="built for another CPU"):
        library.runnable_builds()
    (tmp_path / "libportable.so").touch()
    assert library.runnable_builds() == ("portable",)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_a_kernel_that_is_out_of_memory_fails_its_call_and_the_next_one_works(builds):
    run = subprocess.run([sys.executable, "-c", SHORT_OF_MEMORY], capture_output=True, text=True)
    assert run.stdout == "RESOURCE_EXHAUSTED: tomlm: a kernel is out of memory\n4096.0\n", run.stderr


def test_a_norm_refuses_a_batch_of_gains(builds):
    def norm(gain):
        return builds[0].norm(jnp.ones((2, 1, 4)), 1e-6, False, gain, None)

    with pytest.raises((RuntimeError, ValueError), match="one gain"):
        jax.jit(jax.vmap(norm))(jnp.ones((3, 4))).block_until_ready()
