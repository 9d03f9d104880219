"""Tests run on eight CPU devices, and verify the IR after every pass."""

import gc
import os
from importlib.metadata import version

os.environ["SHARDWRIGHT_VERIFY"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

# These programs are tiny, and making good machine code for them would take most of the run.
flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
# The older emitters compile three times as fast. Later versions of XLA lack them, and `make sweeps` does not use them.
if version("jaxlib").startswith("0.10.") and not os.environ.get("SHARDWRIGHT_TEST_DEFAULT_EMITTERS"):
    flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ["XLA_FLAGS"] = " ".join(flags)

import jax  # noqa: E402

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# JAX's caches grow all through the run, and the cycle collector would go through them again and again.
gc.set_threshold(50_000, 20, 20)
