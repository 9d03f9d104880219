"""A function's parameters: which are static or donated, and what its arguments are called once they are flat."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import jax

from shardwright.api.boundary import PyTree, PyTreeDef, leaf_names
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Source

# The positional and the keyword arguments that are traced. Every call flattens it, so it is a plain pair.
Dynamic = tuple[tuple[PyTree, ...], dict[str, PyTree]]


class StaticArgument(NamedTuple):
    where: int | str  # its position or its name
    type: type  # 1, 1.0 and True are equal, and each needs a trace of its own
    value: object


Static = tuple[StaticArgument, ...]


def _positional_names(fun: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Selection(NamedTuple):
    """Some of a function's parameters, whether they are passed by position or by name."""

    numbers: frozenset[int]
    names: frozenset[str]

    @staticmethod
    def of(
        fun: Callable[..., object], what: str, numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> Selection:
        """From the user's `{what}_argnums` and `{what}_argnames`."""
        numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        names = {names} if isinstance(names, str) else set(names or ())
        if numbers or names:
            _check_selection(fun, what, numbers, names)
            for i, name in enumerate(_positional_names(fun)):
                if i in numbers or name in names:
                    numbers.add(i)
                    names.add(name)
        return Selection(frozenset(numbers), frozenset(names))

    def has_position(self, i: int, count: int) -> bool:
        """Among `count` positional arguments. A negative number counts from their end."""
        return i in self.numbers or i - count in self.numbers


def _check_selection(fun: Callable[..., object], what: str, numbers: Set[int], names: Set[str]) -> None:
    signature = inspect.signature(fun)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    count = len(_positional_names(fun))
    unknown_names = names - signature.parameters.keys()
    unknown_numbers = [i for i in numbers if not -count <= i < count]
    if unknown_names and inspect.Parameter.VAR_KEYWORD not in kinds:
        fault = f"{what}_argnames has {min(unknown_names)!r}"
    elif unknown_numbers and inspect.Parameter.VAR_POSITIONAL not in kinds:
        fault = f"{what}_argnums has {min(unknown_numbers)!r}"
    else:
        return
    raise ShardingError(f"{fault}, but the function's parameters are {signature}. Name one of them.")


class Parameters(NamedTuple):
    """Where a method takes a `tree` and what is `static`, they are those of the two halves that `split` gives."""

    fun: Callable[..., PyTree]
    static: Selection
    donate: Selection

    def split(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> tuple[Dynamic, Static]:
        """The arguments that are traced, and the static ones. It runs on every call."""
        selection = self.static
        if not (selection.numbers or selection.names):
            return (args, kwargs), ()
        static = []
        positional = []
        for i, arg in enumerate(args):
            if selection.has_position(i, len(args)):
                static.append(StaticArgument(i, type(arg), arg))
            else:
                positional.append(arg)
        named = dict(kwargs)
        for name in sorted(selection.names & kwargs.keys()):
            arg = named.pop(name)
            static.append(StaticArgument(name, type(arg), arg))
        return (tuple(positional), named), tuple(static)

    def flat_function(self, tree: PyTreeDef, static: Static) -> Callable[..., PyTree]:
        """The function of the leaves of `tree` alone."""

        def flat(*leaves: object) -> PyTree:
            args, kwargs = tree.unflatten(leaves)
            args = list(args)
            for argument in static:
                if isinstance(argument.where, int):
                    args.insert(argument.where, argument.value)
                else:
                    kwargs[argument.where] = argument.value
            return self.fun(*args, **kwargs)

        flat.__name__ = flat.__qualname__ = getattr(self.fun, "__name__", "function")
        return flat

    def describe_leaves(self, tree: PyTreeDef, static: Static) -> tuple[list[str], list[int]]:
        """The name of each leaf, and the positions of those that belong to donated arguments."""
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        static_positions = {argument.where for argument in static if isinstance(argument.where, int)}
        count = len(args) + len(static_positions)
        positions = [i for i in range(count) if i not in static_positions]
        parameter_names = dict(enumerate(_positional_names(self.fun)))
        names = []
        donated = []
        for i, arg in zip(positions, args, strict=True):
            names += leaf_names(parameter_names.get(i, f"args[{i}]"), arg)
            if self.donate.has_position(i, count):
                donated += jax.tree.leaves(arg)
        for name, arg in sorted(kwargs.items()):
            names += leaf_names(name, arg)
            if name in self.donate.names:
                donated += jax.tree.leaves(arg)
        return names, donated

    @property
    def home(self) -> Source:
        """The line at which the function is defined."""
        code = getattr(inspect.unwrap(self.fun), "__code__", None)
        return Source(code.co_filename, code.co_firstlineno) if code else Source()
