"""How JAX is set up, with a stand-in for NVIDIA's driver."""

import types

import pytest

from tomlm.core.kernels.cuda import driver

GIB = 2**30
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def configured(monkeypatch, *, gib=None, error=0, **variables):
    """The environment afterwards. With no size and no error there is no driver at all."""

    def total_memory(size, device):
        size._obj.value = gib * GIB
        return 0

    library = types.SimpleNamespace(cuInit=lambda _: error, cuDeviceGet=lambda *_: 0, cuDeviceTotalMem_v2=total_memory)
    monkeypatch.setattr(driver, "_library", lambda: library if gib or error else None)
    monkeypatch.setattr(driver, "has_cuda_build", lambda: True)
    monkeypatch.setattr(driver, "os", types.SimpleNamespace(environ=variables))
    driver.configure_jax()
    return variables


@pytest.mark.parametrize(("gib", "spare_gib"), [(8, 1.5), (12, 1.5), (24, 1.92), (80, 6.4)])
def test_a_small_card_keeps_as_much_free_as_the_driver_and_a_screen_need(monkeypatch, gib, spare_gib):
    fraction = float(configured(monkeypatch, gib=gib)[FRACTION])
    assert gib * (1 - fraction) == pytest.approx(spare_gib, abs=0.01)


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
