import platform

import pytest

from tomlm.core.kernels import backends, cpu
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.cpu import library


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
