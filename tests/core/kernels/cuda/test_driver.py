"""How JAX is set up, with a stand-in for NVIDIA's driver."""

import types

import pytest

from tomlm.core.kernels.cuda import driver
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.machine import Card

GIB = 2**30
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def configured(monkeypatch, *, gib=None, free_gib=None, error=0, cuda_version=13000, **variables):
    """The environment afterwards. With no size and no error there is no driver, and with no free size no NVML."""

    def total_memory(size, device):
        size._obj.value = gib * GIB
        return 0

    def driver_version(number):
        number._obj.value = cuda_version
        return 0

    def memory_info(handle, memory):
        memory._obj.free = int(free_gib * GIB)
        return 0

    def succeed(*arguments):
        return 0

    cuda = types.SimpleNamespace(
        cuInit=lambda _: error,
        cuDriverGetVersion=driver_version,
        cuDeviceGet=succeed,
        cuDeviceGetPCIBusId=succeed,
        cuDeviceTotalMem_v2=total_memory,
    )
    nvml = types.SimpleNamespace(
        nvmlInit_v2=succeed,
        nvmlDeviceGetHandleByPciBusId_v2=succeed,
        nvmlDeviceGetMemoryInfo=memory_info,
        nvmlShutdown=succeed,
    )
    libraries = {driver.CUDA: cuda if gib or error else None, driver.NVML: nvml if free_gib else None}
    monkeypatch.setattr(driver, "_library", libraries.get)
    monkeypatch.setattr(driver, "_cuda_builds", lambda: [13])
    monkeypatch.setattr(driver, "os", types.SimpleNamespace(environ=variables))
    driver.configure_jax()
    return variables


@pytest.mark.parametrize(("gib", "spare_gib"), [(8, 1.5), (12, 1.5), (24, 1.92), (80, 6.4)])
def test_a_small_card_keeps_as_much_free_as_the_driver_and_a_screen_need(monkeypatch, gib, spare_gib):
    fraction = float(configured(monkeypatch, gib=gib)[FRACTION])
    assert gib * (1 - fraction) == pytest.approx(spare_gib, abs=0.01)


@pytest.mark.parametrize(("free_gib", "taken_gib"), [(11.8, 10.5), (10.1, 9), (10.2, 9), (1.5, 0.75), (0.1, 0.25)])
def test_memory_that_other_programs_hold_is_not_promised_to_jax(monkeypatch, free_gib, taken_gib):
    fraction = float(configured(monkeypatch, gib=12, free_gib=free_gib)[FRACTION])
    assert 12 * fraction == pytest.approx(taken_gib, abs=0.01)


def test_a_driver_that_is_too_old_for_jax_is_named(monkeypatch, caplog):
    configured(monkeypatch, gib=12)
    assert not caplog.text
    configured(monkeypatch, gib=12, cuda_version=12040)
    assert "supports CUDA 12.4, and this build of JAX needs CUDA 13" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("name", TARGETS)
def test_a_card_is_read_from_the_attributes_of_jax_s_own_device(name):
    assert Card.of(TARGETS[name].mesh().devices.flat[0]) == TARGETS[name].card


@pytest.mark.parametrize("name", [FRACTION, "XLA_CLIENT_MEM_FRACTION"])
def test_the_user_s_fraction_stands(monkeypatch, name):
    assert configured(monkeypatch, gib=8, **{name: "0.5"}) == {name: "0.5"}


def test_with_no_card_jax_starts_on_the_cpu_and_only_a_broken_driver_is_reported(monkeypatch, caplog):
    assert configured(monkeypatch) == {"JAX_PLATFORMS": "cpu"}
    assert configured(monkeypatch, error=driver.CUDA_ERROR_NO_DEVICE) == {"JAX_PLATFORMS": "cpu"}
    assert configured(monkeypatch, JAX_PLATFORMS="cuda") == {"JAX_PLATFORMS": "cuda"}
    assert not caplog.text
    assert configured(monkeypatch, error=803) == {"JAX_PLATFORMS": "cpu"}
    assert "CUDA error 803" in caplog.text
