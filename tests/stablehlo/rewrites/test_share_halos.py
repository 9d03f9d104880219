"""Stencils, however they are written, exchange only halos."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from tests.support import checked, kinds, numbers

GRID = {"x": 4, "y": 2}
TILED = P("x", "y")


def cross(p, w=1):
    return p[2 * w :, w:-w] + 2 * p[: -2 * w, w:-w] + 3 * p[w:-w, 2 * w :] + 5 * p[w:-w, : -2 * w]


def life(u):
    return sum((3 * i + j + 5) * jnp.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))


def fluxes(u):
    down = jnp.abs(jnp.diff(u, axis=0))
    right = jnp.abs(jnp.diff(u, axis=1))
    return u + jnp.diff(jnp.pad(down, [(1, 1), (0, 0)]), axis=0) + jnp.diff(jnp.pad(right, [(0, 0), (1, 1)]), axis=1)


STENCILS = {
    **{mode: lambda u, mode=mode: cross(jnp.pad(u, 1, mode)) for mode in ("edge", "reflect", "symmetric", "wrap")},
    "a wide edge": lambda u: cross(jnp.pad(u, 3, "edge"), 3),
    "rolls": life,
    "indices that wrap or stop": lambda u: u[(jnp.arange(len(u)) + 1) % len(u)] + u[(jnp.arange(len(u)) - 1).clip(0)],
    "fluxes": fluxes,
    "red and black": lambda u: (
        u.at[1:-1:2, 1:-1:2].set(cross(u)[::2, ::2]).at[2:-1:2, 2:-1:2].add(cross(u)[1::2, 1::2])
    ),
}


@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_moves_only_halos(name):
    plan = checked(STENCILS[name], numbers(256, 128), mesh=GRID, ins=TILED, outs=TILED)
    width = 3 if "wide" in name else 1
    exchanges = 2 if "black" in name else 1
    assert set(kinds(plan)) == {"permute"}
    assert plan.cost.bytes <= exchanges * 4 * width * (64 + 2 * width) * 4


@pytest.mark.parametrize("name", STENCILS)
def test_its_gradient_on_uneven_tiles(name):
    checked(jax.grad(lambda u: (STENCILS[name](u) ** 2).sum()), numbers(18, 13), mesh=GRID, ins=TILED, outs=TILED)


def test_upsampling_and_its_gradient_move_nothing():
    def there_and_back(u):
        upsampled, pull_back = jax.vjp(lambda u: jax.image.resize(u, (128, 96), "nearest") ** 2, u)
        return pull_back(upsampled)

    plan = checked(there_and_back, numbers(64, 32), mesh=GRID, ins=TILED, outs=TILED)
    assert kinds(plan) == []


@pytest.mark.parametrize("seed", range(12))
def test_evenly_spaced_indices(seed):
    """Some run out of range, wrap round or repeat, and must stay what they are."""
    rng = random.Random(seed)
    u = numbers(9, 8, 3)

    def draw_index(size):
        """A function that makes an index of any kind, so that an array is traced with the program."""
        start = rng.randint(-1, 3)
        step = rng.choice([1, 2, 3, -1, 0])
        count = rng.randint(1, 4)
        repeats = rng.choice([1, 1, 2, 3])
        period = rng.choice([size, 3, 100])

        def make(kind):
            if kind == "array":
                return (start + step * jnp.arange(count * repeats) // repeats) % period
            return start if kind == "number" else slice(start % size, None, step or 2)

        return make

    makers = [draw_index(size) for size in u.shape]
    index_kinds = rng.sample(["slice", rng.choice(["slice", "number"]), rng.choice(["slice", "array"])], 3)

    def touch(u):
        at = tuple(make(kind) for make, kind in zip(makers, index_kinds, strict=True))
        block = u.at[at].get(mode="clip")
        return (
            block,
            u.at[at].add(2 * block),
            jax.grad(lambda u: (u.at[at].max(-1 - jnp.abs(block)) ** 2).sum())(u + 0.5),
        )

    checked(touch, u, mesh=GRID, ins=TILED, outs=None)


def test_a_halo_is_blamed_on_the_line_of_the_slices():
    def sweep(u):
        around = u[2:] + u[:-2]
        return u.at[1:-1].set(around / 2)

    plan = checked(sweep, numbers(64), mesh=GRID, ins=P("x"), outs=P("x"))
    assert [c.source.line for c in plan.collectives] == [sweep.__code__.co_firstlineno + 1] * 2
