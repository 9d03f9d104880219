import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.models import Llama
from tests.support import SLOW_LINKS

MESH = {"data": 2, "model": 4}


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def project(params, x):
    return x @ params["up"]


def plan_of(fn, *args, ins, outs=None, **options):
    return sw.jit(fn, mesh=MESH, in_shardings=ins, out_shardings=outs, hardware=SLOW_LINKS, **options).plan(*args)


def test_a_reason_names_both_sides_and_the_alternative():
    plan = plan_of(project, {"up": f32(512, 512)}, f32(65536, 512), ins=(P("data"), P("model")), outs=P("model"))
    (gather,) = plan.collectives
    line = project.__code__.co_firstlineno + 1
    assert gather.source[:2] == (__file__, line)
    assert gather.reason == (
        f'params["up"] (f32[512,512]) arrives with its rows split over data, and the matmul at test_explain.py:{line} '
        "needs its rows whole; splitting the contraction instead would all-reduce 33.6 MB"
    )


@pytest.mark.parametrize(
    ("fn", "outs", "words"),
    [
        (lambda x: x, P(), "leaves as result, which has its rows whole"),
        (lambda x: x.sum(0), P(), "as a partial sum over model"),
        (lambda x: jnp.roll(x, 1, 0), P("model"), "needs elements from beyond each tile"),
        (lambda x: jnp.cumsum(x, 0), P("model"), "works along it"),
        (lambda x: lax.with_sharding_constraint(x, P(None, "model")), None, "asks for its rows whole and its columns"),
    ],
)
def test_every_kind_of_collective_has_a_reason_and_a_line(fn, outs, words):
    collective = plan_of(fn, f32(4096, 64), ins=P("model"), outs=outs).collectives[0]
    assert words in collective.reason
    assert collective.source.file == __file__


class Pinned(Llama):
    def layer(self, x, w):
        return super().layer(lax.with_sharding_constraint(x, P()), w)


def llama_plan(kind, ins=None, outs=None):
    model = kind(layers=2, width=256, hidden=1024, heads=8, kv_heads=4, vocabulary=256)
    state, tokens = model.specs(None, None), jax.ShapeDtypeStruct((64, 513), "int32")
    ins, outs = ins or (state, state, P(("data", "model"))), outs or (state, state, P())
    return plan_of(model.step, model.shapes(), model.shapes(), tokens, ins=ins, outs=outs)


def test_a_bad_constraint_is_on_the_first_screen_and_dropping_it_saves_what_was_said():
    bad, line = llama_plan(Pinned), Pinned.layer.__code__.co_firstlineno + 1
    screen = bad.explain().splitlines()
    assert len(screen) <= 36 and max(map(len, screen)) <= 120
    assert f"test_explain.py:{line}" in screen[6]
    advice, good = bad.advice()[0], llama_plan(Llama)
    assert advice.source[:2] == (__file__, line) and advice.text in bad.explain()
    assert advice.seconds == pytest.approx(bad.cost.seconds - good.cost.seconds, rel=0.01)
    assert sum(c.bytes for c in bad.collectives) == bad.cost.bytes > 5 * good.cost.bytes


def test_following_advice_on_the_boundary_saves_what_was_said():
    args = {"up": f32(512, 512)}, f32(65536, 512)
    bad = plan_of(project, *args, ins=(P(), P(None, "model")), outs=P(("data", "model")))
    advice = bad.advice()[0]
    assert advice.text == 'give x P(("data", "model")) in place of P(None, "model")'
    good = plan_of(project, *args, ins=advice.in_shardings, outs=advice.out_shardings)
    assert (advice.seconds, advice.bytes) == (pytest.approx(bad.cost.seconds - good.cost.seconds), bad.cost.bytes)
    assert good.advice() == [] and "Nothing moves" in good.explain()


def test_repeated_layers_share_a_row_and_names_stay_text():
    def chain(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer["\x1b[2J"])
        return x

    text = plan_of(chain, [{"\x1b[2J": f32(64, 64)}] * 12, f32(8192, 64), ins=P("model"), outs=P("model")).explain(
        advice=False
    )
    assert text.count("all_gather") == 1 and " 12  all_gather" in text and "layers[*]" in text
    assert "\x1b" not in text and "Advice" not in text


def test_expect_shows_the_offenders():
    plan = plan_of(lambda x: x, f32(64, 64), ins=P("model"), outs=P())
    plan.expect(bytes=12288, memory="1MB", collectives=1, never=["all_to_all", "any over data"])
    for limits, words in [
        ({"bytes": "12kB"}, "receives 12.3 kB"),
        ({"collectives": 0}, "runs 1 collective,"),
        ({"never": "all-gather over model"}, "No .all-gather over model"),
    ]:
        with pytest.raises(AssertionError, match=f"(?s){words}.*all_gather  model.*arrives"):
            plan.expect(**limits)
    with pytest.raises(AssertionError, match=r"(?s)at the peak.*f32\[64,64\]"):
        plan.expect(memory=1000)
    for never in ("all_gahter", "permute over modle"):
        with pytest.raises(sw.ShardingError, match="never has"):
            plan.expect(never=never)
