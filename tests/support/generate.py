"""Random programs: ops, shapes, element types and a mesh.

A program is a list of seeds, one for each step, so that a failure can be shrunk by leaving steps out.
"""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tests.support import numbers
from tests.support.steps import FLOATS, MOVES, SIZES, STEPS, Draw, patterns

MESHES = [
    {"x": 2},
    {"x": 3},
    {"x": 4},
    {"x": 5},
    {"x": 8},
    {"x": 2, "y": 2},
    {"x": 2, "y": 3},
    {"x": 4, "y": 2},
    {"x": 2, "y": 2, "z": 2},
]


class Recipe(NamedTuple):
    seed: int
    steps: tuple[int, ...]
    is_compiled: bool = False
    unsplit: frozenset[int] = frozenset()  # sites that get their first option
    favoured: tuple = ()  # further kinds of step, from which most are drawn

    @property
    def axes(self):
        return MESHES[self.seed % len(MESHES)]

    @property
    def has_64_bits(self):
        return self.seed % 7 == 3

    @property
    def only_moves(self):
        """Whether its arguments hold any bits at all, and its results must have exactly the same."""
        return self.seed % 5 == 4 and not self.favoured


def recipe(seed, is_compiled=False, favoured=()):
    rng = random.Random(seed)
    steps = tuple(rng.getrandbits(32) for _ in range(rng.randint(1, 4)))
    return Recipe(seed, steps, is_compiled, favoured=tuple(favoured))


class Program:
    """The steps of a recipe that suit their operands. Make and call it under `jax.enable_x64(recipe.has_64_bits)`."""

    def __init__(self, recipe):
        self.recipe, self.taken, self.names = recipe, [], []
        self.is_manual = False  # whether it has a `shard_map`
        self.fill = patterns if recipe.only_moves else numbers
        r = self._draw(recipe.seed, None, False)
        shape = [r.choice(SIZES) for _ in range(r.choice([1, 2, 2, 2, 3, 3]))]
        dtype = r.choice([r.dtype(), r.dtype(), r.choice(FLOATS)]) if recipe.only_moves else r.dtype()
        self.args = [self.fill(*shape, dtype=dtype, seed=recipe.seed)]
        pool = [jax.ShapeDtypeStruct(shape, dtype)]
        for seed in recipe.steps:
            pool += self._take_if_it_suits(seed, pool)

    def _draw(self, seed, new, one_device):
        return Draw(seed, new, self.fill, self.recipe.axes, one_device)

    def _step(self, r):
        if self.recipe.favoured and r.random() < 0.7:
            return r.choice(self.recipe.favoured)
        return r.choice(MOVES if self.recipe.only_moves else STEPS)

    def _apply(self, r, pool):
        return self._step(r)(r, pool[-1] if r.random() < 0.7 else r.choice(pool))

    def _take_if_it_suits(self, seed, pool):
        asked = []

        def new(value):
            asked.append(value)
            return jnp.asarray(value)

        try:
            jaxpr, result = jax.make_jaxpr(
                lambda *pool: self._apply(self._draw(seed, new, False), pool), return_shape=True
            )(*pool)
        except (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError, NotImplementedError):
            return []
        if any(math.prod(leaf.shape) > 2000 or leaf.ndim > 4 for leaf in jax.tree.leaves(result)):
            return []
        self.taken.append(seed)
        self.names.append(self._step(self._draw(seed, None, False)).__name__)
        self.args += asked
        self.is_manual |= any(eqn.primitive.name == "shard_map" for eqn in jaxpr.eqns)
        return [] if isinstance(result, list) else [result]

    def __call__(self, *args, one_device=False):
        pending = iter(args)
        pool, final = [next(pending)], []
        for seed in self.taken:
            result = self._apply(self._draw(seed, lambda _: next(pending), one_device), pool)
            if isinstance(result, list):
                final += result
            else:
                pool.append(result)
        return [pool[-1], *pool[1:-1][: self.recipe.seed % 2], *final]

    def lowered(self, one_device=False):
        def program(*args):
            return self(*args, one_device=one_device)

        return jax.jit(program, keep_unused=True).lower(*self.args)
