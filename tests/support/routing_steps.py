"""Random programs of gathers, scatters and sorts, under options that move rows between devices.

Their indices are spread evenly, crowd on one device, repeat, or lie out of range.
"""

import random
from functools import cached_property
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardwright.stablehlo.reshard import routing
from shardwright.stablehlo.rules.sort import _Sort
from tests.support import steps
from tests.support.generate import Program
from tests.support.steps import Draw, real, small, wide
from tests.support.trials import Trial

LENGTHS = [2, 3, 5, 8, 13, 24, 37, 64]


class SkewedDraw(Draw):
    def ids(self, shape, size):
        rng = np.random.default_rng(self.getrandbits(16))
        one_tile = max(size // 8, 1)
        ids = self.choice(
            [
                lambda: rng.integers(-2, size + 2, shape),
                lambda: rng.integers(0, one_tile, shape),
                lambda: size - 1 - rng.integers(0, one_tile, shape),
                lambda: np.full(shape, rng.integers(size + 1)),
                lambda: np.resize(rng.permutation(size), shape),
                lambda: np.resize(np.arange(size)[::-1], shape),
            ]
        )()
        return self.new(ids.astype(self.choice(["int32", "int32", "uint32", "int16"])))


def some_ids(r, x):
    return r.ids([r.choice(LENGTHS), *r.choice([[], [], [3]])], len(x))


def look_up(r, x):
    mode = r.choice(["clip", "fill"]) if x.dtype.itemsize > 1 else "clip"
    return x.at[some_ids(r, x)].get(mode=mode)


def look_up_points(r, x):
    rows = some_ids(r, x)
    return x.at[rows, r.ids(rows.shape, x.shape[1])].get(mode="clip")


def look_up_in_each(r, x):
    ids = r.ids((len(x), r.choice(LENGTHS)), x.shape[1])
    return jax.vmap(lambda table, ids: table.at[ids].get(mode="clip"))(x, ids)


def overwrite(r, x):
    """On a CPU, one device takes the updates in order, so the last one to a row stays."""
    ids = some_ids(r, x)
    return x.at[ids].set(r.like(x, ids.shape + x.shape[1:]), mode=r.choice(["drop", "clip"]))


def combine(r, x):
    x = wide(real(x))
    ids = some_ids(r, x)
    method = getattr(x.at[ids], r.choice(["add", "add", "subtract", "max", "min"]))
    return small(method(r.like(x, ids.shape + x.shape[1:]), mode="drop"))


def gradient(r, x):
    ids = some_ids(r, x)
    found, back = jax.vjp(lambda table: table[ids], wide(real(x)).astype(jnp.float32))
    return small(back(r.like(found))[0])


def there_and_back(r, x):
    order = jnp.argsort(r.ids(x.shape[:1], 4))
    return r.choice([lambda y: y, lambda y: y[jnp.argsort(order)], lambda y: x.at[order].set(y[::-1])])(x[order])


def sort(r, x):
    x = real(x)
    dim = r.choice([0, r.dim(x)])
    return r.choice(
        [
            lambda: jnp.sort(x, dim),
            lambda: jnp.argsort(x, dim, descending=r.random() < 0.3),
            lambda: lax.sort((x, r.like(wide(x))), dim)[1],
            lambda: x.ravel()[jnp.argsort(x.ravel())],
            lambda: jnp.unique(wide(x), size=5),
        ]
    )()


def lengthen(r, x):
    return r.like(x, (r.choice(LENGTHS), *x.shape[1:]))


MOVES = [look_up, look_up_points, look_up_in_each, overwrite, there_and_back, steps.gather, lengthen]
STEPS = [*MOVES, combine, combine, gradient, steps.scatter, sort, sort, sort, steps.dot]


class RoutingProgram(Program):
    def _draw(self, seed, new, one_device):
        return SkewedDraw(seed, new, self.fill, self.recipe.axes, one_device)

    def _step(self, r):
        return r.choice(MOVES if self.recipe.only_moves else STEPS)


class RoutingTrial(Trial):
    def __init__(self, recipe):
        self.recipe = recipe
        self.program = RoutingProgram(recipe)
        self.lowered = self.program.lowered()

    @cached_property
    def picks(self):
        """Gathers, scatters and sorts get an option that communicates, if one is among the first few drawn."""
        rng = random.Random(self.recipe.seed + 1)
        picks = []
        for site in self.forced.graph.sites:
            is_wanted = site.op.name in ("stablehlo.gather", "stablehlo.scatter", "stablehlo.sort")
            drawn = [self.forced.drawn(site, rng) for _ in range(12 if is_wanted else 1)]
            picks.append(max(drawn, key=lambda option: option.moves))
        return picks


def check(recipe):
    """Compare with one device, and give the op and the strategy of each option that communicates.

    Tiles are tiny. So sorts are offered whatever they move, and most programs get so few slots that rounds repeat.
    """
    with (
        jax.enable_x64(recipe.has_64_bits),
        mock.patch.object(_Sort, "_gathered_bits", lambda *_: float("inf")),
        mock.patch.object(routing, "_OVERFLOW_CHANCE", 0.9 if recipe.seed % 4 else routing._OVERFLOW_CHANCE),
    ):
        trial = RoutingTrial(recipe)
        trial.check_compiled() if recipe.is_compiled else trial.check_simulated()
        picks = zip(trial.forced.graph.sites, trial.picks, strict=True)
        return {(site.op.name, option.rule.strategy) for site, option in picks if option.moves}
