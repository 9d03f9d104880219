"""Random sequences of calls: one function under `sw.jit` and under `jax.jit`, while the world around them changes."""

import random
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardwright as sw
from tests.support import SPLITTING, assert_same
from tests.support.generate import Program, recipe

_OFFSET = jax.make_user_context(0)
EVENTS = []


def event(method):
    """Marks a method of `Sequence` as something that may happen."""
    EVENTS.append(method)
    return method


def statistics(tree):
    """What a training loop computes of a tree. Padding would change each of them."""
    leaves = [jnp.nan_to_num(leaf.astype(jnp.complex64).real).clip(-9, 9) for leaf in jax.tree.leaves(tree)]
    return [sum((leaf + 1).sum() for leaf in leaves), sum(jnp.ones_like(leaf).sum() for leaf in leaves)]


def _unchanged(function):
    return function


class Sequence:
    """A random function under both kinds of jit, and the world in which they are called."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.program = Program(recipe(seed))
        self.axes = recipe(seed).axes
        self.axis_type = self.rng.choice([AxisType.Auto, AxisType.Explicit])
        self.mesh_given_as = self.rng.choice(["sizes", "mesh", "context"])
        self.mesh = self._mesh(jax.devices())
        self.offset = 0  # the value of the context `_OFFSET`
        self.hidden = 0  # a value that the function closes over
        self.theirs = jax.jit(lambda *args: self.function(*args))
        results = self.theirs.eval_shape(*self.program.args)
        self.ours = sw.jit(
            self.function,
            mesh={"sizes": self.axes, "mesh": self.mesh, "context": None}[self.mesh_given_as],
            in_shardings=tuple(map(self._spec, self.program.args)),
            out_shardings=jax.tree.map(self._spec, results),
            hardware=SPLITTING,
        )
        self.log = [f"{self.program.names} on {self.axes}, {self.axis_type.name}, given as {self.mesh_given_as}"]

    def function(self, *args):
        """It depends on a context, which a cache key must cover, and on a value that only a new trace sees."""
        return {"results": self.program(*args, one_device=True), "added": jnp.arange(5) + _OFFSET.value + self.hidden}

    def _mesh(self, devices):
        sizes = tuple(self.axes.values())
        return Mesh(np.reshape(devices[: np.prod(sizes)], sizes), tuple(self.axes), (self.axis_type,) * len(sizes))

    def _spec(self, x, even=False):
        """A random spec, or now and then None. An `even` one is always a spec that `jax.device_put` takes."""
        dims = [[] for _ in x.shape]
        for name, size in self.axes.items():
            dim = self.rng.randrange(x.ndim + 1)
            if dim == x.ndim:
                continue
            is_even = not dims[dim] and x.shape[dim] % size == 0 and x.size > 0
            if is_even or not even:
                dims[dim].append(name)
        return P(*map(tuple, dims)) if even or self.rng.random() < 0.7 else None

    def _check(self, wrap_ours=_unchanged, wrap_theirs=_unchanged, args=None):
        """Call both functions, each as wrapped, and compare. Only ours gets `args`."""
        with _OFFSET(self.offset):
            want = wrap_theirs(self.theirs)(*self.program.args)
            with jax.set_mesh(self.mesh) if self.mesh_given_as == "context" else nullcontext():
                got = wrap_ours(self.ours)(*(args or self.program.args))
        assert_same(got, want, 1e-4)
        return got, want

    @event
    def call(self):
        got, want = self._check()
        assert_same(statistics(jax.device_get(got)), statistics(want), 1e-3)
        assert [leaf.shape for leaf in jax.tree.leaves(got)] == [leaf.shape for leaf in jax.tree.leaves(want)]
        assert np.all(got["added"] == np.asarray(want["added"]))
        devices = jax.tree.leaves(got["added"])[0].devices()
        assert devices == set(self.mesh.devices.flat)

    @event
    def call_on_placed_arrays(self):
        args = [jax.device_put(x, NamedSharding(self.mesh, self._spec(x, even=True))) for x in self.program.args]
        for _ in range(2):  # The second call takes the shortcut.
            self._check(args=args)

    @event
    def call_inside_another(self):
        def outer(inner):
            return lambda *args: statistics(inner(*args)["added"]) + inner(*args)["results"]

        mesh = None if self.mesh_given_as == "context" else self.mesh
        self._check(lambda inner: sw.jit(outer(inner), mesh=mesh), outer)

    @event
    def call_inside_jax_jit(self):
        self._check(lambda f: jax.jit(lambda *args: f(*args)))

    @event
    def change_the_context(self):
        self.offset += 1
        self.call()

    @event
    def change_the_devices(self):
        if self.mesh_given_as == "context":
            self.mesh = self._mesh(self.rng.sample(jax.devices(), 8))
        self.call()

    @event
    def clear_the_cache(self):
        self.hidden += 10
        self.ours.clear_cache()
        self.theirs.clear_cache()
        self.call()


def failure(seed):
    """What happened and what went wrong, or None."""
    with jax.enable_x64(recipe(seed).has_64_bits):
        sequence = Sequence(seed)
        try:
            jax.block_until_ready(sequence.theirs(*sequence.program.args))
        except jax.errors.JaxRuntimeError:
            return None  # XLA cannot run it on one device.
        for happening in sequence.rng.choices(EVENTS, k=3):
            sequence.log.append(happening.__name__)
            try:
                happening(sequence)
            except Exception as error:
                return f"seed {seed}: {'; '.join(sequence.log)}: {error!r:.600}"
    return None
