"""Exposed and hidden time, as a plan shows it and as its trace has it."""

import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardwright as sw
from shardwright.core.ir import Source
from shardwright.report import trace
from shardwright.report.facts import Label, Loop, Slice, Streams
from shardwright.report.units import format_seconds
from tests.support.overlapping import TWO_STREAMS, f32, plan_layers

VERSION_1 = Path(__file__).parents[1] / "api" / "version-1.plan"


def tracks_in(text):
    events = json.loads(text)["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    for slices in tracks.values():
        assert all(round(1e3 * (a["ts"] + a["dur"])) <= round(1e3 * b["ts"]) for a, b in pairwise(slices))
    return tracks


def tracks_of(plan, tmp_path):
    plan.save_trace(tmp_path / "trace.json")
    return tracks_in((tmp_path / "trace.json").read_text())


def busy(slices):
    return sum(slice["dur"] for slice in slices) / 1e6


def end(tracks):
    return max(slices[-1]["ts"] + slices[-1]["dur"] for slices in tracks.values()) / 1e6


def test_a_second_stream_hides_part_of_the_same_collectives():
    one, two = plan_layers(replace(TWO_STREAMS, streams=1)), plan_layers()
    assert [c.seconds for c in two.collectives] == pytest.approx([c.seconds for c in one.collectives])
    assert one.cost.exposed_seconds == one.cost.transfer_seconds == pytest.approx(two.cost.transfer_seconds)
    assert "exposed" not in repr(one) + one.explain(advice=False)

    cost = two.cost
    hidden = cost.transfer_seconds - cost.exposed_seconds
    assert 0 < hidden < cost.transfer_seconds and cost.seconds == pytest.approx(one.cost.seconds - hidden)
    assert sum(c.exposed_seconds for c in two.collectives) == cost.exposed_seconds
    assert f"{format_seconds(cost.exposed_seconds)} of {format_seconds(cost.transfer_seconds)} of" in repr(two)
    lines = two.explain(advice=False).split("\n")
    assert f"another {format_seconds(hidden)} of them is hidden" in lines[1]
    head, first = lines[lines.index("Costliest collectives") + 1 :][:2]
    longest_wait = max(c.exposed_seconds for c in two.collectives)
    assert head.split()[:2] == ["exposed", "time"] and first.strip().startswith(format_seconds(longest_wait))


@pytest.mark.parametrize("streams", [1, 2])
def test_a_trace_adds_up_to_its_plan(tmp_path, streams):
    plan = plan_layers(replace(TWO_STREAMS, streams=streams))
    tracks = tracks_of(plan, tmp_path)
    cost = plan.cost
    copies = [slice for slice in tracks["kernels"] if slice["name"].startswith("copies for ")]
    assert list(tracks) == ["kernels", "collectives"] and copies
    assert end(tracks) == pytest.approx(cost.seconds, rel=1e-4)
    assert busy(tracks["collectives"] + copies) == pytest.approx(cost.transfer_seconds, rel=1e-4)
    assert busy(tracks["kernels"]) - busy(copies) == pytest.approx(cost.seconds - cost.exposed_seconds, rel=1e-4)
    assert len(tracks["collectives"]) == sum(c.trips for c in plan.collectives)
    assert sum(slice["args"]["bytes"] for slice in tracks["collectives"]) == pytest.approx(cost.bytes)
    assert {slice["args"]["source"] for slice in tracks["collectives"]} == {str(c.source) for c in plan.collectives}
    assert all("overlapping.py:" in slice["args"]["source"] for slice in tracks["kernels"])
    assert "matmul" in {slice["name"] for slice in tracks["kernels"]}


def test_a_prefetched_gather_is_not_called_two_steps():
    def layer(x, w):
        return x @ lax.with_sharding_constraint(w, P()), None

    layout = {"mesh": "x=4", "in_shardings": (P("x"), P(None, "x")), "method": "propagate"}
    step = sw.jit(lambda x, ws: lax.scan(layer, x, ws)[0], **layout, hardware=TWO_STREAMS)
    before, inside = step.plan(f32(4096, 512), f32(6, 512, 512)).collectives
    assert "steps" not in before.reason + inside.reason


def test_long_and_nested_loops_are_cut_and_keep_their_length(tmp_path, monkeypatch):
    def settle(x):
        return lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x) - x.mean(), x)

    def step(x):
        x = lax.fori_loop(0, 10**6, lambda _, x: jnp.tanh(settle(x)), x)
        return lax.fori_loop(0, 3, lambda _, x: jnp.cos(x), x)

    monkeypatch.setattr(trace, "MAX_SLICES", 500)
    plan = sw.jit(step, mesh="x=4", in_shardings=P("x"), hardware=TWO_STREAMS).plan(f32(1 << 24))
    tracks = tracks_of(plan, tmp_path)
    names = [slice["name"] for slice in tracks["kernels"]]
    unrolled = names.count("tanh")
    assert 250 < sum(map(len, tracks.values())) <= 500 and names.count("cosine") == 3
    assert f"{10**6 - unrolled:,} more trips, not unrolled" in names and names.count("sine") == unrolled**2
    assert end(tracks) == pytest.approx(plan.cost.seconds)


def test_transfers_that_cross_get_a_track_each():
    collective = sw.Collective("permute", ("x",), 8, 3, 1, Source(), "")
    transfers = [Slice(0, 3, -1, 0, 0), Slice(2, 2, 0, 0, 0)]
    streams = Streams([Label("permute", collective.source)], [Loop(2, 2, 2, -1)], [], transfers)
    tracks = tracks_in(trace.chrome_trace("step", streams, [collective]))
    assert {name: len(slices) for name, slices in tracks.items()} == {"collectives": 2, "collectives, beside others": 1}


def test_a_saved_plan_gives_the_same_figures_and_trace(tmp_path):
    plan = plan_layers()
    plan.save(tmp_path / "step.plan")
    loaded = sw.load(tmp_path / "step.plan")
    assert (loaded.cost, loaded.collectives, repr(loaded)) == (plan.cost, plan.collectives, repr(plan))
    assert loaded._repr_html_() == plan._repr_html_()
    assert tracks_of(loaded, tmp_path) == tracks_of(plan, tmp_path)


def test_in_a_file_of_the_first_release_all_is_exposed(tmp_path):
    sw.load(VERSION_1).save(tmp_path / "again.plan")
    for plan in (sw.load(VERSION_1), sw.load(tmp_path / "again.plan")):
        assert plan.cost.exposed_seconds == plan.cost.transfer_seconds == sum(c.seconds for c in plan.collectives) > 0
        with pytest.raises(sw.ShardingError, match="kept no timeline"):
            plan.save_trace(tmp_path / "trace.json")
