"""Tests run on eight CPU devices."""

import os

# These programs are tiny, and optimising their machine code would take most of the run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ["SHARDWRIGHT_VERIFY"] = "1"  # after every pass
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
