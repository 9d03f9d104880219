"""One signature of a function, with flat arguments and results: traced at once, and planned when a plan is needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardwright.api.boundary import (
    Entry,
    constraint_of,
    leaves_a_choice,
    memory_in,
    path_text,
    spread,
    type_constraint,
    type_spec,
)
from shardwright.api.caller import Caller
from shardwright.api.plan import Plan
from shardwright.api.planning import make_plan
from shardwright.api.settings import Settings
from shardwright.core.ir import Type
from shardwright.core.ir.program import DEVICE
from shardwright.core.sharding import Constraint
from shardwright.core.system.collector import without_collection
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of, raw, typed
from shardwright.jax_runtime.convention import Convention, Holding, unusual
from shardwright.jax_runtime.embed import Runner, is_plain
from shardwright.jax_runtime.trace import Argument, lower, shape_of, stage
from shardwright.jax_runtime.uneven import value_of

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


def memory_said(given: Any) -> str | None:
    return given.call.holdings[given.side][given.position].memory if isinstance(given, Later) else memory_in(given)


class Given(NamedTuple):
    """One argument: its shape, how it comes, and what the user said of its sharding."""

    shape: jax.ShapeDtypeStruct
    entry: Entry
    holding: Holding = Holding()
    is_ref: bool = False

    @property
    def key(self) -> Hashable:
        return self.shape.shape, self.shape.dtype, self.shape.weak_type, self.entry[0], self.holding, self.is_ref


class Call:
    """Its arguments are `constants`, which the function closed over, and then the function's own.

    Its results are the function's, and then the last value of each ref.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        given: Sequence[Given],
        outs: Any,
        settings: Settings,
        caller: Caller,
        donated: Sequence[int] = (),
        typed_first: bool = False,
    ) -> None:
        """`outs` is a prefix of the result. `caller` describes the function's own arguments."""
        self.settings, self.original = settings, function
        self.is_explicit = bool(settings.abstract_mesh.explicit_axes)
        holdings = list(map(self._holding, given))
        arguments = list(map(self._argument, given, holdings))
        on_host = [i for i, holding in enumerate(holdings) if holding.memory != DEVICE]
        fetched = {i for i in on_host if given[i].holding.memory == DEVICE}
        self.staged = staged = stage(_fetching(function, fetched), arguments, settings.abstract_mesh, typed_first)
        self.constants, extra = staged.constants, len(staged.constants)
        self.shapes = [*map(shape_of, self.constants), *(argument.shape for argument in given)]
        self.out_tree: Any = jax.tree.structure(staged.results)
        avals = staged.traced.jaxpr.out_avals
        self.results = list(map(shape_of, avals))
        ins = [(None, "", ())] * extra + [argument.entry for argument in given]
        said = spread(outs, self.out_tree, "out_shardings") + [ins[i] for i in staged.refs]
        self.entries = ins, self._with_types(ins, said, avals) if staged.is_typed else said
        self.holdings = (
            [Holding(memory_of(constant)) for constant in self.constants] + holdings,
            [self._result_holding(*pair) for pair in zip(said, avals, strict=True)],
        )
        self.donated, self.derived = [extra + i for i in donated], dict[Hashable, Any]()
        titles = ["a closed-over array"] * extra + list(caller.arguments)
        self.caller = caller._replace(
            arguments=titles,
            results=[*(caller.results or names("result", staged.results)), *(titles[i] for i in staged.refs)],
            out_tree=lambda leaves: self.out_tree.unflatten(leaves[: self.out_tree.num_leaves]),
        )
        self._plan: Plan | None = None
        self._planning = threading.RLock()

    def _holding(self, given: Given) -> Holding:
        """Without a word on it, an argument stays in the memory where it is."""
        memory = memory_said(given.entry[0]) or given.holding.memory
        unreduced = given.holding.unreduced and bool(self._promise(given.entry, given.shape).sharding.partial)
        return given.holding._replace(memory=memory, unreduced=unreduced)

    def _argument(self, given: Given, holding: Holding) -> Argument:
        if not self.is_explicit:
            return Argument(given.shape, memory=holding.memory, is_ref=given.is_ref)
        sharding, mesh = self._promise(given.entry, given.shape).sharding, self.settings.abstract_mesh
        is_unreduced = holding.unreduced or bool(_spec_in(given.entry[0]).unreduced)
        spec = type_spec(sharding, given.shape.shape, mesh, is_unreduced, holding.reduced)
        return Argument(given.shape, spec, holding.memory, given.is_ref)

    def _with_types(self, ins: Sequence[Entry], said: Sequence[Entry], avals: Sequence[Any]) -> list[Entry]:
        """Where nothing is said of a result, it has the sharding in its type.

        Types know nothing of what the planner chooses for an argument. So once the user asks it to, a type without any
        axis does not count.
        """
        mesh, entries = self.settings.abstract_mesh, []
        asks_the_planner = any(leaves_a_choice(entry[0]) for entry in ins)
        for entry, aval in zip(said, avals, strict=True):
            spec = aval.sharding.spec
            counts = any(spec.partitions) or spec.unreduced or spec.reduced or not asks_the_planner
            is_pinned = entry[0] is None and counts
            entries.append(
                (type_constraint(spec, aval.ndim, mesh, self.settings.mesh), *entry[1:]) if is_pinned else entry
            )
        return entries

    def _result_holding(self, entry: Entry, aval: Any) -> Holding:
        memory = memory_said(entry[0]) or memory_of(aval)
        if not self.is_explicit:
            return Holding(memory)
        spec = aval.sharding.spec if entry[0] is None else _spec_in(entry[0])
        is_even = self._promise(entry, aval).sharding.is_even(aval.shape)
        return Holding(memory, bool(spec.unreduced) and is_even, spec.reduced)

    def _promise(self, entry: Entry, shape: Any, type: Type | None = None) -> Constraint:
        given = entry[0].sharding() if isinstance(entry[0], Later) else entry[0]
        if isinstance(entry[0], Later):
            given = given.with_dims(given.dims[: len(shape.shape)])
        return constraint_of(given, *entry[1:], type or Type(shape.shape, "f32"), self.settings.mesh, len(shape.shape))

    def promises(self, side: int) -> list[Constraint]:
        """For the arguments or the results, as JAX shapes them."""
        return [
            self._promise(*pair) for pair in zip(self.entries[side], (self.shapes, self.results)[side], strict=True)
        ]

    @cached_property
    def is_plain(self) -> bool:
        """Whether the whole boundary is even, and none of it partial."""
        pairs = zip(self.promises(0) + self.promises(1), self.shapes + self.results, strict=True)
        return all(is_plain(Type(shape.shape, "f32"), promise.sharding) for promise, shape in pairs)

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            with self._planning:
                self._plan = self._plan or self._planned()
        return self._plan

    def _planned(self) -> Plan:
        settings = self.settings
        with without_collection():
            module, hoisted, callbacks = lower(self.staged, settings.mesh, settings.platform, NESTED)
            main, extra = module.functions[module.main], len(hoisted)
            ins = [Constraint.free(settings.mesh, v.rank) for v in main.args[:extra]]
            ins += map(self._promise, self.entries[0], self.shapes, [v.type for v in main.args[extra:]])
            outs = list(map(self._promise, self.entries[1], self.results, [v.type for v in main.returns]))
            convention = Convention(
                ins=unusual(self.holdings[0], extra),
                outs=unusual(self.holdings[1]),
                weak=[i for i, shape in enumerate(self.results) if shape.weak_type],
                callbacks=callbacks,
                has_effects=bool(private.outer_effects(self.staged.traced)),
                keep_unused=settings.keep_unused,
                compiler_options=settings.compiler_options or {},
            )
            caller = self.caller._replace(
                arguments=["a closed-over array"] * extra + list(self.caller.arguments),
                constants=[*hoisted, *self.constants],
                convention=convention,
            )
            return make_plan(module, ins, outs, [extra + i for i in self.donated], settings, caller)

    def run(self, arrays: Sequence[Any], runner: Runner | None = None, donates: bool = True) -> list[Any]:
        runner, constants = runner or self.plan._runner, self.plan._caller.constants
        placed = runner.place(raw([*constants[: len(constants) - len(self.constants)], *arrays]))
        results = runner.run(placed, not donates or any(isinstance(x, jax.core.Tracer) for x in placed))
        return list(map(typed, results, self.results))

    def finish(self, arrays: Sequence[Any], results: list[Any]) -> Any:
        """Write to the refs among `arrays`, and give the function's result."""
        for i, last in zip(self.staged.refs, results[self.out_tree.num_leaves :], strict=True):
            ref, value = arrays[i], value_of(last)
            ref[...] = value if isinstance(value, jax.core.Tracer) else jax.device_put(value, ref.sharding)
        return self.caller.out_tree(results)


private.keep_weakly_in_caches(Call)


def _spec_in(given: Any) -> PartitionSpec:
    spec = given.spec if isinstance(given, NamedSharding) else given
    return spec if isinstance(spec, PartitionSpec) else PartitionSpec()


def _fetching(function: Callable[..., Any], fetched: set[int]) -> Callable[..., Any]:
    """Only `in_shardings` puts these arguments on the host. By their types the function expects them on the device."""

    def call(*arrays: Any) -> Any:
        return function(
            *(jax.device_put(x, jax.memory.Space.Device) if i in fetched else x for i, x in enumerate(arrays))
        )

    call.__name__ = function.__name__
    return call if fetched else function


def names(root: str, tree: Any) -> list[str]:
    return [path_text(root, path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]
