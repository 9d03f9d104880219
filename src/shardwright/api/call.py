"""One signature of a function, with flat arguments and results: traced at once, and planned when a plan is needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from shardwright.api.boundary import constraint_of, path_text, spread
from shardwright.api.cache import make_plan
from shardwright.api.pipeline import Caller
from shardwright.api.plan import Plan
from shardwright.api.settings import Settings
from shardwright.collector import without_collection
from shardwright.ir import Type
from shardwright.runtime.embed import Runner, is_key, is_plain, raw
from shardwright.runtime.trace import lower, shape_of, stage
from shardwright.sharding import Constraint

# What the user gave for one leaf, and where: a root such as "in_shardings" and a path.
Entry = tuple[Any, str, Any]
# Lowering rules that a call needs for the calls inside it.
NESTED: list[tuple[Any, Any]] = []


@dataclass(frozen=True)
class Later:
    """In place of a sharding: the one that another call's plan gives to its argument or result."""

    call: Call
    side: int  # 0 for arguments, and 1 for results
    position: int

    def sharding(self) -> Any:
        body = self.call.plan._body
        return (body.ins[len(body.ins) - len(self.call.shapes) :], body.outs)[self.side][self.position][1]


class Call:
    """Its arguments are `constants`, which the function closed over, and then the function's own."""

    def __init__(
        self,
        function: Callable[..., Any],
        shapes: Sequence[Any],
        ins: Sequence[Entry],
        outs: Any,
        settings: Settings,
        caller: Caller,
        donated: Sequence[int] = (),
    ) -> None:
        """`outs` is a prefix of the result. `caller` describes the function's own arguments."""
        self.settings, self.original = settings, function
        with without_collection():
            self.staged = staged = stage(function, shapes, settings.abstract_mesh, lambda: self._specs(ins, shapes))
        self.constants, extra = staged.constants, len(staged.constants)
        self.shapes = [*map(shape_of, self.constants), *shapes]
        self.out_tree: Any
        self.results, self.out_tree = jax.tree.flatten(staged.results)
        self.entries = [(None, "", ())] * extra + list(ins), spread(outs, self.out_tree, "out_shardings")
        self.donated, self.derived = [extra + i for i in donated], dict[Hashable, Any]()
        self.caller = caller._replace(
            arguments=["a closed-over array"] * extra + list(caller.arguments),
            results=caller.results or names("result", staged.results),
            out_tree=self.out_tree.unflatten,
            weak=[i for i, shape in enumerate(self.results) if shape.weak_type],
        )
        self.is_explicit = AxisType.Explicit in settings.abstract_mesh.axis_types
        self.keys = {i: shape.dtype for i, shape in enumerate(self.results) if is_key(shape)}

    def _promise(self, entry: Entry, shape: Any, type: Type | None = None) -> Constraint:
        given = entry[0].sharding() if isinstance(entry[0], Later) else entry[0]
        if isinstance(entry[0], Later):
            given = given.with_dims(given.dims[: len(shape.shape)])
        return constraint_of(given, *entry[1:], type or Type(shape.shape, "f32"), self.settings.mesh, len(shape.shape))

    def _specs(self, entries: Sequence[Entry], shapes: Sequence[Any]) -> list[PartitionSpec]:
        return [self._promise(entry, shape).sharding.to_spec() for entry, shape in zip(entries, shapes, strict=True)]

    def promises(self, side: int) -> list[Constraint]:
        """For the arguments or the results, as JAX shapes them."""
        return [
            self._promise(*pair) for pair in zip(self.entries[side], (self.shapes, self.results)[side], strict=True)
        ]

    @cached_property
    def is_plain(self) -> bool:
        """Whether `jax.Array`s can hold the whole boundary."""
        pairs = zip(self.promises(0) + self.promises(1), self.shapes + self.results, strict=True)
        return all(is_plain(Type(shape.shape, "f32"), promise.sharding) for promise, shape in pairs)

    @cached_property
    def plan(self) -> Plan:
        settings = self.settings
        with without_collection():
            module, hoisted, callbacks = lower(self.staged, settings.mesh, settings.platform, NESTED)
            main, extra = module.functions[module.main], len(hoisted)
            ins = [Constraint.free(settings.mesh, v.rank) for v in main.args[:extra]]
            ins += map(self._promise, self.entries[0], self.shapes, [v.type for v in main.args[extra:]])
            outs = list(map(self._promise, self.entries[1], self.results, [v.type for v in main.returns]))
            caller = self.caller._replace(
                arguments=["a closed-over array"] * extra + list(self.caller.arguments),
                constants=[*hoisted, *self.constants],
                callbacks=callbacks,
            )
            return make_plan(module, ins, outs, [extra + i for i in self.donated], settings, caller)

    def run(self, arrays: Sequence[Any], runner: Runner | None = None, donates: bool = True) -> list[Any]:
        runner, constants = runner or self.plan._runner, self.plan._caller.constants
        placed = runner.place(raw([*constants[: len(constants) - len(self.constants)], *arrays]))
        results = runner.run(placed, not donates or any(isinstance(x, jax.core.Tracer) for x in placed))
        return [jax.random.wrap_key_data(x, dtype=self.keys[i]) if i in self.keys else x for i, x in enumerate(results)]


def names(root: str, tree: Any) -> list[str]:
    return [path_text(root, path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]
