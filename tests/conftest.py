import os
import sys
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tests compile hundreds of tiny programs and barely run them.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.join(tempfile.gettempdir(), "tomlm-test-programs"))  # noqa: PTH118
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# transformers imports an optional package named `kernels`, and would find our folder.
sys.modules["kernels"] = None
os.environ["USE_HUB_KERNELS"] = "0"

import jax  # noqa: E402
from jaxtyping import install_import_hook  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
SHAPE_CHECKED = {
    "compiler": ["layers", "network"],
    "kernels": ["xla", "cpu.sampler", "cpu.tiling", "matrix", "operands", "quantize"],
    "runtime": ["grammar", "lora", "packing", "request", "rules", "step"],
}
install_import_hook(
    [f"tomlm.{package}.{module}" for package, modules in SHAPE_CHECKED.items() for module in modules],
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",  # An int will do for a float.
)
