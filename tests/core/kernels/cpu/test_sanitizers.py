import platform
import shutil
import subprocess
from pathlib import Path

import pytest

import tomlm.core.kernels.cpu

SOURCES = Path(tomlm.core.kernels.cpu.__file__).parent / "src"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl"]
FLAGS = {
    "portable": [],
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
    "avx512bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
    "dotprod": ["-march=armv8.2-a+dotprod"],
    "i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    "i8mmbf16": ["-march=armv8.2-a+dotprod+i8mm+bf16"],
}


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("sanitizer", "build", "rounds"),
    [
        ("address", "best", 150),
        pytest.param("thread", "best", 30, marks=pytest.mark.full),
        *(pytest.param("address,undefined", build, 2000, marks=pytest.mark.full) for build in FLAGS),
        pytest.param("thread", "portable", 500, marks=pytest.mark.full),
    ],
)
def test_odd_shapes_from_several_threads(builds, tmp_path, sanitizer, build, rounds):
    runnable = [kernels.cpu_build for kernels in builds]
    if build not in ("best", *runnable):
        pytest.skip(f"this CPU lacks {build}")
    flags = ["-std=c++17", "-O0", "-g1", "-pthread", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    flags += FLAGS[runnable[0] if build == "best" else build]
    # As one unit, the standard headers are read once.
    units = [f"-include{path}" for path in sorted(SOURCES.glob("*.cc")) if path.stem not in ("handlers", "probe")]
    program = tmp_path / "stress"
    subprocess.run(
        ["c++", *flags, f"-I{SOURCES}", *units, Path(__file__).with_name("stress.cc"), "-o", program], check=True
    )
    # The sanitizers' fixed memory maps can clash with address randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed, "true"], capture_output=True).returncode:
        fixed = []
    run = subprocess.run([*fixed, program, str(rounds)], capture_output=True, text=True, timeout=600)
    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr
