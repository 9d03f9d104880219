"""What is computed for all pairs of two split sides runs in a ring, and keeps the values of one device."""

import random
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.fit import excerpts
from shardwright.core.ir.loops import body_of
from shardwright.stablehlo.rings import online
from tests.support import assert_same, checked, kinds, normal
from tests.support.rings import in_rings, random_program, rings_of, with_less_memory

HARDWARE = sw.Hardware(flops_per_s=1e10, bytes_per_s=1e8, latency_s=0, memory_bytes_per_s=1e10, streams=2)
ROWS = P("x")


def attention(q, k, v):
    return jax.nn.dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def gradient(fn):
    return lambda *args: jax.grad(lambda *args: (fn(*args) ** 2).sum(), range(len(args)))(*args)


def heads(length, dtype="f4"):
    """Two heads of queries share one of keys and values."""
    return [normal(length, count, 4, seed=seed).astype(dtype) for seed, count in enumerate((2, 1, 1))]


def matmuls_by_ring(body):
    return [sum(op.name == "stablehlo.dot_general" for op in body_of(ring).walk()) for ring in rings_of(body)]


def forced(fn, *args, tolerance=1e-4):
    """The program with rings over three devices, once it has given what one device gives."""
    rewrites, body = in_rings(fn, args, (len(args[0]), len(args[1])), x=3)
    assert_same(rewrites.run(body, args), jax.tree.leaves(jax.jit(fn)(*args)), tolerance)
    return body


def sent_in_loops(plan):
    return [(each.kind, each.trips) for each in plan.collectives if each.trips > 1]


def test_keys_and_values_go_round_under_a_limit_and_their_gradients_with_them():
    def centred(q, k, v):
        out = attention(q, k, v)
        return out - out.mean(0)

    options = {"mesh": {"x": 4}, "ins": ROWS, "outs": ROWS, "hardware": HARDWARE, "tolerance": 1e-4}
    plan = checked(gradient(centred), *heads(254), **options, memory_limit=200_000)
    assert set(kinds(plan)) == {"permute", "all_reduce"}
    assert sent_in_loops(plan) == [("permute", 4)] * (2 + 4)
    assert "the ring at test_rings.py" in plan.collectives[0].reason


def test_a_ring_hides_a_gather_that_would_be_exposed_although_all_fits():
    def forces(points):
        apart = points[:, None] - points
        return (apart / ((apart**2).sum(-1, keepdims=True) + 1) ** 1.5).sum(1)

    slow = replace(HARDWARE, bytes_per_s=1e7)
    options = {"mesh": {"x": 4}, "ins": ROWS, "outs": ROWS, "tolerance": 1e-4}
    plan = checked(forces, normal(256, 3), **options, hardware=slow)
    gathering = checked(forces, normal(256, 3), **options, hardware=slow, blocks=False)
    assert sent_in_loops(plan) == [("permute", 4)]
    assert kinds(gathering) == ["all_gather"]
    assert plan.cost.seconds < gathering.cost.seconds


def test_no_ring_is_tried_where_the_batch_is_split(monkeypatch):
    monkeypatch.setattr("shardwright.core.with_rings.run_in_rings", pytest.fail)
    shapes = [jax.ShapeDtypeStruct((4, 256, 1, 4), "f4")] * 3
    options = {"mesh": {"x": 4}, "in_shardings": ROWS, "out_shardings": ROWS, "hardware": HARDWARE}
    assert sw.jit(jax.nn.dot_product_attention, **options, memory_limit=100_000).plan(*shapes).rewrites


def test_attention_takes_the_seven_matmuls_of_flash_attention_also_in_a_scan():
    def layers(q, k, v):
        return lax.scan(lambda q, _: (attention(q, k, v), None), q, length=2)[0]

    assert matmuls_by_ring(in_rings(gradient(attention), heads(37), (37, 37), x=3)[1]) == [2, 5]
    assert matmuls_by_ring(forced(gradient(layers), *heads(37))) == [2, 5]


def test_repeated_heads_travel_once_and_positions_not_at_all():
    def repeating(q, k, v):
        return attention(q, jnp.repeat(k, 2, 1), jnp.repeat(v, 2, 1))

    _, body = in_rings(gradient(repeating), heads(36), (36, 36), x=3)
    passed = [[op.result.type.size for op in body_of(ring).ops if op.name == "sw.view"] for ring in rings_of(body)]
    assert passed == [[36 * 4] * 2, [36 * 4] * 4]


def test_a_contrastive_loss_takes_one_round_and_its_gradient_another():
    def loss(images, texts, labels):
        logits = images @ texts.T
        picked = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")
        return (
            jax.nn.logsumexp(logits, 1).mean()
            + jax.nn.logsumexp(logits, 0).mean()
            - picked.mean()
            - logits.diagonal().mean()
        )

    labels = np.arange(35, dtype="i4") * 3 % 38
    assert matmuls_by_ring(forced(jax.value_and_grad(loss, (0, 1)), normal(35, 4), normal(35, 4, seed=1), labels)) == [
        1,
        3,
    ]


def test_huge_scores_masked_blocks_and_empty_rows_give_what_one_device_gives():
    def extreme(a, b):
        scores = 1e3 * a @ b.T
        mask = jnp.tri(*scores.shape, -2, dtype=bool)
        masked = jnp.where(mask, scores, -jnp.inf)
        sums = [jax.nn.logsumexp(masked, 1), jax.nn.logsumexp(scores, 1, where=mask)]
        return *sums, jax.nn.softmax(masked) @ b, jax.nn.softmax(scores, where=mask) @ b

    whole_numbers = [np.round(normal(length, 4)) for length in (34, 40)]
    assert rings_of(forced(extreme, *whole_numbers))


def test_a_sum_of_halves_is_scaled_before_it_could_overflow():
    def average(a, b):
        return jax.nn.softmax(a @ b.T) @ (b + 4000)

    forced(average, np.zeros((32, 2), "f2"), np.zeros((64, 2), "f2"), tolerance=1e-3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a @ b.T,
        lambda a, b: (a @ b.T + b @ a.T[:, ::-1]).cumsum(1).sum(1),
        lambda a, b: ((scores := a @ b.T) * scores.T).sum(1),
        jax.grad(lambda a, b: (a @ b.T).max(1).sum()),
    ],
    ids=["returned", "in order", "transposed", "compared with its maximum"],
)
def test_what_needs_more_than_one_block_is_left_as_it_is(fn):
    assert in_rings(fn, [normal(36, 4)] * 2, (36, 36), x=3)[1] is None


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sweep] * (seed not in (5, 9, 15, 28))) for seed in range(360)]
)
def test_any_program_over_all_pairs_keeps_its_values_in_rings(seed):
    with jax.enable_x64(True):
        fn, args, lengths, axes = random_program(seed)
        rewrites, body = in_rings(fn, args, lengths, **axes)
        assert rings_of(body)
        rng = random.Random(seed)
        body = with_less_memory(rewrites, body, rng)
        assert_same(rewrites.run(body, args, rng), jax.tree.leaves(jax.jit(fn)(*args)), 1e-9)


def layers_of_attention(count, wrap):
    def model(q, k, v):
        for _ in range(count):
            q = jnp.sin(q + wrap(attention)(q, k, v))
        return q

    return gradient(model)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint], ids=["saved", "checkpointed"])
def test_each_layer_of_a_long_program_is_rewritten_in_an_excerpt_as_it_would_be_in_the_whole(wrap):
    fn = layers_of_attention(4, wrap)
    with mock.patch.object(excerpts, "_MARGIN", 10**6):
        _, whole = in_rings(fn, heads(48), (48, 48), x=3)
    with mock.patch.object(excerpts, "_MARGIN", 2):
        body = forced(fn, *heads(48), tolerance=1e-3)
    assert sorted(matmuls_by_ring(body)) == sorted(matmuls_by_ring(whole))
    assert len(list(body.walk())) == len(list(whole.walk()))


def test_the_rewrite_of_a_layer_looks_at_no_more_ops_in_a_deeper_model():
    def longest_excerpt(count):
        with mock.patch.object(online, "make_sums_online", side_effect=online.make_sums_online) as rewrite:
            in_rings(layers_of_attention(count, lambda fn: fn), heads(48), (48, 48), x=3)
        return max(len(call.args[0].ops) for call in rewrite.call_args_list)

    assert longest_excerpt(32) < 1.2 * longest_excerpt(16)
