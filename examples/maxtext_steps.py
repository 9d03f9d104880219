"""MaxText's own train step and decode through `sw.jit`. docs/maxtext.md says how to install MaxText.

python examples/maxtext_steps.py train|decode [SETTING=VALUE ...]    runs a toy Llama on 8 CPU devices, beside jax.jit
python examples/maxtext_steps.py 70B|405B [SETTING=VALUE ...]        plans a train step from shapes, without devices
"""

import math
import os
import sys
import tempfile
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText then asks for none of Google Cloud's libraries.

import jax
import maxtext
import numpy as np
from flax import nnx
from flax.core.spmd import logical_axis_rules
from maxtext.configs import pyconfig
from maxtext.inference.maxengine.maxengine import MaxEngine, engine_api
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import maxtext_utils, sharding, train_utils

import shardwright as sw

OFFLINE = {
    "run_name": "shardwright",
    "base_output_directory": Path(tempfile.gettempdir(), "maxtext"),
    "hardware": "cpu",
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "skip_jax_distributed_system": True,
    "override_model_config": True,
    **dict.fromkeys(["enable_checkpointing", "enable_goodput_recording", "monitor_goodput", "log_config"], False),
}
TOY = {
    "model_name": "llama3.1-8b",
    "base_num_decoder_layers": 2,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 8,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "vocab_size": 256,
    "max_prefill_predict_length": 8,
    "max_target_length": 16,
    "per_device_batch_size": 1,
    "dtype": "float32",
    "ici_tensor_parallelism": 2,
}
# A model, and a mesh of H100s whose last axis lies inside a host.
LARGE = {
    "70B": ("llama3.1-70b", {"data": 4, "fsdp": 32, "tensor": 8}),
    "405B": ("llama3.1-405b", {"fsdp": 128, "tensor": 8}),
}


def use_cpu_devices(count):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def configure(**settings):
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = pyconfig.initialize(["", str(base), *(f"{key}={value}" for key, value in (OFFLINE | settings).items())])
    jax.config.update("jax_default_prng_impl", config.prng_impl)
    return config


def jitted_train_step(jit, config, mesh):
    """The train step under `jit`, with MaxText's own shardings; and the shapes of its state and of a batch."""
    shapes, _, state_shardings, _, model = train_compile.get_shaped_inputs(mesh, config)
    parameter_shardings, state_shardings = sharding.maybe_update_params_sharding_with_opt(config, state_shardings)
    batch_sharding = sharding.get_input_data_sharding(config, mesh)
    step, ins, outs, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, batch_sharding, state_shardings, model, config, parameter_shardings
    )
    return jit(step, in_shardings=ins, out_shardings=outs, static_argnums=static, donate_argnums=donated), shapes


def train_toy(**settings):
    config = configure(**TOY | {"learning_rate": 1e-2, "warmup_steps_fraction": 0} | settings)
    losses = {}
    for jit in (jax.jit, sw.jit):
        _, _, _, _, mesh, _, _, loader, *_, state = train_utils.setup_train_loop(config, recorder=None)
        step, _ = jitted_train_step(jit, config, mesh)
        state = nnx.state(state)
        batch = loader.load_next_batch()
        losses[jit] = []
        with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
            for _ in range(3):
                state, metrics = step(state, batch)
                losses[jit].append(float(metrics["scalar"]["learning/loss"]))
    np.testing.assert_allclose(losses[sw.jit], losses[jax.jit], rtol=1e-4)
    print("The losses are those of jax.jit:", *(f"{loss:.4f}" for loss in losses[sw.jit]))


def generate_tokens(engine, parameters, prompt, count):
    """The tokens that follow `prompt`, and the logits of the last."""
    keys = jax.random.split(jax.random.PRNGKey(0), count + 1)
    padded = np.pad(prompt, (0, engine.max_prefill_length - len(prompt)))
    prefix, _ = engine.prefill(params=parameters, padded_tokens=padded, true_length=len(prompt), rng=keys[0])
    state = engine.insert(prefix, engine.init_decode_state(), slot=0)
    tokens = []
    for key in keys[1:]:
        state, _ = engine.generate(parameters, state, rng=key)
        tokens.append(int(state["tokens"][0, 0]))
    return tokens, np.asarray(state["logits"][0])


def decode_toy(**settings):
    if not is_dataclass(engine_api.ResultTokens):  # Without JetStream it is a stand-in, which no jit can return.
        indices = ["tokens_idx", "valid_idx", "length_idx", "samples_per_slot"]
        jax.tree_util.register_dataclass(engine_api.ResultTokens, ["data", "log_prob"], indices)
    engine = MaxEngine(configure(**TOY | settings))
    parameters = engine.load_params()  # Without a checkpoint they are random.
    prompt = np.array([1, 17, 42, 99, 7], "int32")
    want_tokens, want_logits = generate_tokens(engine, parameters, prompt, 6)
    engine.prefill = sw.jit(engine.prefill, mesh=engine.mesh)
    engine.generate = sw.jit(engine.generate, mesh=engine.mesh, donate_argnames="decode_state")
    tokens, logits = generate_tokens(engine, parameters, prompt, 6)
    np.testing.assert_array_equal(tokens, want_tokens)
    np.testing.assert_allclose(logits, want_logits, atol=1e-3)
    print("The tokens are those of jax.jit:", *tokens)


def plan_large(model_name, axes, **settings):
    """MaxText builds its mesh of devices, so CPU devices stand in for the GPUs. Nothing runs on them."""
    use_cpu_devices(math.prod(axes.values()))
    sizes = {f"ici_{name}_parallelism": size for name, size in axes.items()}
    run = {"model_name": model_name, "max_target_length": 4096, "per_device_batch_size": 1}
    config = configure(**run | sizes | settings)
    mesh = maxtext_utils.get_mesh_from_config(config)
    step, shapes = jitted_train_step(partial(sw.jit, hardware="h100", platform="cuda"), config, mesh)
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        return step.plan(*shapes)


if __name__ == "__main__":
    what, *flags = sys.argv[1:] or ["train"]
    settings = dict(flag.split("=", 1) for flag in flags)
    if what in LARGE:
        print(plan_large(*LARGE[what], **settings).explain(advice=False))
    else:
        use_cpu_devices(8)
        {"train": train_toy, "decode": decode_toy}[what](**settings)
