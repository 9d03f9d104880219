"""The pretrained models are downloaded, so they run only with SHARDWRIGHT_TEST_PRETRAINED=1."""

import os

import jax
import numpy as np
import pytest

import shardwright as sw
from tests.support import SPLITTING, assert_same, normal

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs transformers")

from torch.distributed.tensor import Partial, Replicate, Shard  # noqa: E402

from shardwright.torch import from_module, from_placements, to_placements  # noqa: E402

pretrained = pytest.mark.skipif(not os.environ.get("SHARDWRIGHT_TEST_PRETRAINED"), reason="downloads a model")
AUTO = {"mesh": {"data": 2, "model": 4}, "in_shardings": sw.AUTO, "hardware": SPLITTING, "strict": True}
SMALL = {
    "gpt2": {"n_layer": 1, "n_embd": 32, "n_head": 4, "vocab_size": 61, "n_positions": 16},
    "llama": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 61}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
}


def load(auto, name):
    torch.manual_seed(0)
    if name in SMALL:
        return auto.from_config(transformers.AutoConfig.for_model(name, **SMALL[name])).eval()
    return auto.from_pretrained(name, dtype=torch.float32).eval()


def assert_logits_and_gradients_match(model, x, tolerance=5e-3):
    function, parameters = from_module(model)

    def loss(parameters, x):
        logits = function(parameters, x)["logits"]
        return -jax.nn.log_softmax(logits)[..., 1].mean(), logits

    gradients, logits = sw.jit(jax.grad(loss, has_aux=True), **AUTO)(parameters, x)
    want = model(torch.from_numpy(x)).logits
    (-want.log_softmax(-1)[..., 1].mean()).backward()
    assert_same(logits, want.detach().numpy(), 1e-4)
    largest = max(float(p.grad.abs().max()) for p in model.parameters())
    for name, parameter in model.named_parameters():
        scale = float(parameter.grad.abs().max()) + 1e-3 * largest
        np.testing.assert_allclose(gradients[name], parameter.grad, rtol=0, atol=tolerance * scale, err_msg=name)


LANGUAGE = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("name", ["gpt2", "llama", *(pytest.param(name, marks=pretrained) for name in LANGUAGE)])
def test_a_language_model_matches_pytorch(name):
    model, tokens = load(transformers.AutoModelForCausalLM, name), np.arange(20, 44, dtype=np.int32).reshape(2, 12)
    assert_logits_and_gradients_match(model, tokens)
    function, parameters = from_module(model)

    def extend(parameters, tokens, at):
        return tokens.at[:, at].set(function(parameters, tokens)["logits"][:, at - 1].argmax(-1))

    step, ours, theirs = sw.jit(extend, **AUTO), tokens, torch.from_numpy(tokens[:, :6]).long()
    parameters = jax.device_put(parameters, step.plan(parameters, ours, 6).in_shardings[0])
    for at in range(6, 12):
        ours = np.asarray(step(parameters, ours, at))  # A sharded array would make the second call compile again.
        theirs = torch.cat([theirs, model(theirs).logits[:, -1:].argmax(-1)], 1)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["resnet", pytest.param("microsoft/resnet-50", marks=pretrained)])
def test_a_resnet_matches_pytorch(name):
    """In 64 bits: in 32, rounding puts a few of its million ReLUs on the other side of zero, and gradients jump."""
    model = load(transformers.AutoModelForImageClassification, name).double()
    with jax.enable_x64():
        assert_logits_and_gradients_match(model, normal(2, 3, 64, 64).astype(float), 1e-6)


def test_dropout_follows_its_key():
    function, parameters = from_module(torch.nn.Dropout().train())
    step = sw.jit(lambda key: function(parameters, np.ones(64, np.float32), dropout_key=key), **AUTO)
    first, again, other = (np.asarray(step(jax.random.key(seed))).tolist() for seed in (0, 0, 1))
    assert first == again != other and set(first) == {0, 2}


@pytest.mark.parametrize(
    ("placements", "text"),
    [((Shard(0), Shard(0)), "x*y, _"), ((Shard(1), Replicate()), "_, x"), ((Partial("max"), Shard(0)), "y, _; max x")],
)
def test_placements_go_there_and_back(placements, text):
    sharding = from_placements(placements, {"x": 2, "y": 4}, (8, 5))
    assert (str(sharding), to_placements(sharding, (8, 5))) == (text, placements)


def test_what_has_no_counterpart_is_refused():
    mesh = {"x": 2, "y": 4}
    for call, message in [
        (lambda: from_placements([Shard(0), Shard(0)], mesh, (9,)), "other tiles"),
        (lambda: from_placements([Partial("avg"), Replicate()], mesh, (8,)), "has no sharding"),
        (lambda: to_placements(sw.Sharding.parse("y*x", mesh), (8,)), "order of the mesh"),
    ]:
        with pytest.raises(sw.ShardingError, match=message):
            call()


def test_a_module_is_rewritten_to_fit():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 8))
    function, parameters = from_module(model)
    gradient = jax.grad(lambda parameters, x: (function(parameters, x) ** 2).mean())
    x = normal(1001, 8)
    step = sw.jit(gradient, mesh={"x": 1}, memory_limit="1MB")
    assert step.plan(parameters, x).rewrites
    assert_same(step(parameters, x), jax.jit(gradient)(parameters, x), 1e-4)
    with pytest.raises(sw.DoesNotFit):
        sw.jit(gradient, mesh={"x": 1}, memory_limit="1MB", recompute=False, blocks=False).plan(parameters, x)
