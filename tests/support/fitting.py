"""Apply one rewrite that saves memory to a program, wherever it can apply, and partition the result at random."""

import random
from dataclasses import replace

from shardwright.core.compile import Driver
from shardwright.core.fit.blocks import find_blocking, run_in_blocks
from shardwright.core.fit.builder import Cut
from shardwright.core.fit.cuts import Cutter, RegionGraph
from shardwright.core.fit.expansions import unshare_expansions
from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.recompute import recompute_after
from shardwright.core.fit.recompute_scans import recompute_in_scans
from shardwright.core.sharding import Mesh
from shardwright.core.target import Machine, Target
from shardwright.stablehlo.dialect import STABLEHLO
from tests.support import SPLITTING
from tests.support.forced import Forced, on_the_mesh


def tiles(devices):
    return STABLEHLO.builder(Machine(Mesh(("block",), (devices,)), SPLITTING, Target(name="any")))


class Rewrites:
    def __init__(self, lowered, **axes):
        self.forced = Forced(lowered.compiler_ir(), as_planned=True, **axes or {"x": 1})
        self.builder = STABLEHLO.fit_builder()
        self.facts = OpFacts(SPLITTING)
        self.cutter = Cutter(self.facts, self.builder, tiles)
        self.body = unshare_expansions(self.builder.before_fitting(self.forced.program.body), 0)

    def in_blocks(self, body, seed, dim, count, above_bytes=0):
        graph = RegionGraph(body)
        cuts = self.cutter.spread(graph, seed, Cut(dim), seed.shape[dim], above_bytes)
        blocking = find_blocking(graph, cuts, seed.shape[dim], above_bytes, self.facts)
        return run_in_blocks(body, blocking, count, self.facts, self.builder)

    def recomputed(self, body, turn, price=1e9):
        body = recompute_in_scans(body, lambda value: price * value.type.bytes, self.facts, self.builder)
        return recompute_after(body, min(turn, len(body.ops) - 1), price, self.facts, self.builder)

    def at_random(self, rng):
        """One to three rewrites, one after another."""
        body = self.body
        for _ in range(rng.randint(1, 3)):
            values = [value for op in body.ops for value in op.results if value.known is None and value.type.size]
            places = [(value, dim) for value in values for dim, size in enumerate(value.shape) if size > 1]
            if places and rng.random() < 0.7:
                seed, dim = rng.choice(places)
                count = rng.randint(2, min(seed.shape[dim], 4))
                body = self.in_blocks(body, seed, dim, count, rng.choice([0, seed.type.bytes - 1]))
            elif body.ops:
                body = self.recomputed(body, rng.randrange(len(body.ops)), 10 ** rng.uniform(-13, 0))
        return body

    def run(self, body, args, rng=None):
        (results,) = on_the_mesh([self.partitioned(body, rng)], args, self.forced.axes)
        return results

    def partitioned(self, body, rng=None):
        """Under a random option for every op."""
        forced = self.forced
        job = forced.driver.job
        forced.driver = Driver(replace(job, program=job.program.with_body(self.builder.after_fitting(body))))
        forced.graph = forced.driver.graph
        rng = rng or random.Random(0)
        picks = [forced.drawn(site, rng) for site in forced.graph.sites]
        return forced.partitioned(picks)
