"""One signature of a function, with flat arguments and results: traced at once, and planned when a plan is needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import Primitive

from shardwright.api.boundary import PyTree, PyTreeDef, leaf_names
from shardwright.api.caller import Caller
from shardwright.api.plan import Plan
from shardwright.api.planning import Request, make_plan
from shardwright.api.settings import Settings
from shardwright.api.signature import Leaf, is_on, trace_signature
from shardwright.core.ir import Type, Value
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.core.system.collector import without_collection
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import from_tensor, to_tensors
from shardwright.jax_runtime.convention import Convention, non_default_holdings
from shardwright.jax_runtime.runner import Runner, is_plain
from shardwright.jax_runtime.trace import lower
from shardwright.jax_runtime.uneven import value_of

# Lowering rules that a call needs for the calls inside it. `transforms` adds its primitive's.
NESTED_LOWERINGS: list[tuple[Primitive, Callable[..., object]]] = []

_CONSTANT_NAME = "a closed-over array"


class Call:
    """Its `arguments` are the `constants`, which the function closed over, and then the function's own.

    Its `results` are the function's, and then the last value of each ref.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        given: Sequence[Leaf],
        out_shardings: PyTree,
        settings: Settings,
        caller: Caller,
        donated: Sequence[int] = (),
        typed_first: bool = False,
    ) -> None:
        """`given`, `caller` and `donated` describe the function's own arguments."""
        self.function = function
        self.settings = settings
        self.is_explicit = bool(settings.abstract_mesh.explicit_axes)
        self.staged, self.arguments, self.results = trace_signature(
            function, given, out_shardings, settings, typed_first
        )
        self.result_shapes = [leaf.shape for leaf in self.results]
        self.constants = self.staged.constants
        self.out_tree: PyTreeDef = jax.tree.structure(self.staged.results)
        self.donated = [len(self.constants) + i for i in donated]
        names = [_CONSTANT_NAME] * len(self.constants) + list(caller.arguments)
        self.caller = caller._replace(
            arguments=names,
            results=leaf_names("result", self.staged.results) + [names[i] for i in self.staged.refs],
            out_tree=lambda leaves: self.out_tree.unflatten(leaves[: self.out_tree.num_leaves]),
        )
        self.derived: dict[Hashable, Any] = {}  # what `transforms` has made of this call, which lives as long
        self._plan: Plan | None = None
        self._planning = threading.RLock()

    def promises(self, leaves: Sequence[Leaf]) -> list[Constraint]:
        return [leaf.promise(self.settings.mesh) for leaf in leaves]

    @cached_property
    def is_plain(self) -> bool:
        """Whether the whole boundary is even, and none of it partial."""
        leaves = self.arguments + self.results
        pairs = zip(leaves, self.promises(leaves), strict=True)
        return all(is_plain(Type(leaf.shape.shape, "f32"), promise.sharding) for leaf, promise in pairs)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            with self._planning, without_collection():
                self._plan = self._plan or make_plan(self.request())
        return self._plan

    def argument_sharding(self, position: int) -> Sharding:
        """As the plan has it."""
        # Counted from the end: lowering may put more constants in front.
        return self.plan._body.ins[position - len(self.arguments)].sharding

    def result_sharding(self, position: int) -> Sharding:
        """As the plan has it."""
        return self.plan._body.outs[position].sharding

    def request(self) -> Request:
        """Lower the function. That gives all that planning needs."""
        settings = self.settings
        own_mesh = settings.mesh if is_on(settings, self.staged) else Mesh.of(self.staged.mesh)
        # The `hoisted` constants are those that lowering has turned into the module's first arguments.
        module, hoisted, callbacks = lower(self.staged, own_mesh, settings.platform, NESTED_LOWERINGS)
        main = module.functions[module.main]
        first = len(hoisted)

        def promises(leaves: Sequence[Leaf], values: Sequence[Value]) -> list[Constraint]:
            return [leaf.promise(settings.mesh, value.type) for leaf, value in zip(leaves, values, strict=False)]

        ins = [Constraint.free(settings.mesh, value.rank) for value in main.args[:first]]
        ins += promises(self.arguments, main.args[first:])
        outs = promises(self.results, main.returns)
        convention = Convention(
            ins=non_default_holdings([leaf.holding for leaf in self.arguments], first),
            outs=non_default_holdings([leaf.holding for leaf in self.results]),
            weak=[i for i, shape in enumerate(self.result_shapes) if shape.weak_type],
            callbacks=callbacks,
            has_effects=bool(private.outer_effects(self.staged.traced)),
            keep_unused=settings.keep_unused,
            compiler_options=settings.compiler_options or {},
        )
        caller = self.caller._replace(
            arguments=[_CONSTANT_NAME] * first + list(self.caller.arguments),
            constants=[*hoisted, *self.constants],
            convention=convention,
        )
        return Request(module, ins, outs, [first + i for i in self.donated], settings, caller)

    def run(self, arrays: Sequence[object], runner: Runner | None = None, inline: bool = False) -> list[jax.Array]:
        """From all `arguments` to all `results`. `inline` leaves out the runner's `jax.jit`, so nothing is donated."""
        runner = runner or self.plan._runner
        constants = self.plan._caller.constants
        hoisted = constants[: len(constants) - len(self.constants)]
        placed = runner.place(to_tensors([*hoisted, *arrays]))
        results = runner.run(placed, inline or any(isinstance(x, jax.core.Tracer) for x in placed))
        return list(map(from_tensor, results, self.result_shapes))

    def finish(self, arrays: Sequence[Any], results: list[jax.Array]) -> PyTree:
        """Write to the refs among `arrays`, and give the function's result."""
        for i, last in zip(self.staged.refs, results[self.out_tree.num_leaves :], strict=True):
            ref = arrays[i]
            value = value_of(last)
            ref[...] = value if isinstance(value, jax.core.Tracer) else jax.device_put(value, ref.sharding)
        return self.caller.out_tree(results)

    def refuse_compiler_options(self) -> None:
        """For a call inside another jit."""
        if self.settings.compiler_options:
            raise self.settings.nested_options(self.function.__name__)


private.keep_weakly_in_caches(Call)
