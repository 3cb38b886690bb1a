import gc
import importlib.metadata
import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tests compile hundreds of tiny programs and barely run them.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"  # The older emitters take a third of the time.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "tomlm-test-programs"))  # noqa: PTH118
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ["TOMLM_WARM_START"] = "0"  # Tests patch the code, and leave nothing in the user's cache.
os.environ["USE_HUB_KERNELS"] = "0"

import jax
from jaxtyping import install_import_hook

gc.set_threshold(100_000)  # With Python's 700, tracing spends a seventh of its time in the collector.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
SHAPE_CHECKED = {
    "compiler": ["layers"],
    "core.formats": ["matrix", "quantize"],
    "core.kernels": ["interface", "xla", "cpu.sampler", "cpu.tiling", "operands"],
    "loading": ["lora"],
    "runtime": ["request", "execute.packing", "execute.step", "schedule.sampler_state"],
    "text": ["grammar"],
}
install_import_hook(
    [f"tomlm.{package}.{module}" for package, modules in SHAPE_CHECKED.items() for module in modules],
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",  # An int will do for a float.
)
