"""A function's parameters: which are static or donated, and what its arguments are called once they are flat."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from shardwright.api.boundary import PyTreeDef
from shardwright.api.call import names
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Source


def _positional(fun: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class Chosen(NamedTuple):
    """Some of a function's parameters, whether they are passed by position or by name."""

    numbers: frozenset[int]
    names: frozenset[str]

    @staticmethod
    def of(
        fun: Callable[..., Any], what: str, numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> Chosen:
        numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        names = {names} if isinstance(names, str) else set(names or ())
        if numbers or names:
            parameters = inspect.signature(fun).parameters.values()
            kinds = {p.kind for p in parameters}
            positional = _positional(fun)
            stray: list[Any] = (
                sorted(names - {p.name for p in parameters}) if inspect.Parameter.VAR_KEYWORD not in kinds else []
            )
            if inspect.Parameter.VAR_POSITIONAL not in kinds:
                stray += sorted(i for i in numbers if not -len(positional) <= i < len(positional))
            if stray:
                key = f"{what}_argnames" if isinstance(stray[0], str) else f"{what}_argnums"
                raise ShardingError(
                    f"{key} has {stray[0]!r}, but the function's parameters are {inspect.signature(fun)}. "
                    "Name one of them."
                )
            pairs = [(i, name) for i, name in enumerate(positional) if i in numbers or name in names]
            numbers, names = numbers | {i for i, _ in pairs}, names | {name for _, name in pairs}
        return Chosen(frozenset(numbers), frozenset(names))

    def has(self, i: int, count: int) -> bool:
        return i in self.numbers or i - count in self.numbers


class Parameters(NamedTuple):
    """Where a method takes a `tree` and what is `static`, they are those of the two halves that `split` gives."""

    fun: Callable[..., Any]
    static: Chosen
    donate: Chosen

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]:
        """The arguments that are traced; and the position or name, type and value of each static one."""
        static = self.static
        if not (static.numbers or static.names):
            return (args, kwargs), ()
        fixed: dict[int | str, Any] = {i: arg for i, arg in enumerate(args) if static.has(i, len(args))}
        fixed |= {name: kwargs[name] for name in sorted(static.names & kwargs.keys())}
        dynamic = (
            tuple(arg for i, arg in enumerate(args) if i not in fixed),
            {k: v for k, v in kwargs.items() if k not in fixed},
        )
        return dynamic, tuple((where, type(value), value) for where, value in fixed.items())

    def flat(self, tree: PyTreeDef, static: tuple[Any, ...]) -> Callable[..., Any]:
        def flat(*leaves: Any) -> Any:
            args, kwargs = tree.unflatten(leaves)
            args = list(args)
            for where, _, value in static:
                args.insert(where, value) if isinstance(where, int) else kwargs.update({where: value})
            return self.fun(*args, **kwargs)

        flat.__name__ = flat.__qualname__ = getattr(self.fun, "__name__", "function")
        return flat

    def leaves(self, tree: PyTreeDef, static: tuple[Any, ...]) -> tuple[list[str], list[int]]:
        """The name of each, and which belong to donated arguments."""
        args, kwargs = tree.unflatten(range(tree.num_leaves))
        fixed, known = (
            [where for where, _, _ in static if isinstance(where, int)],
            dict(enumerate(_positional(self.fun))),
        )
        count = len(args) + len(fixed)
        placed = zip((i for i in range(count) if i not in fixed), args, strict=True)
        roots = [(known.get(i, f"args[{i}]"), arg, self.donate.has(i, count)) for i, arg in placed]
        roots += [(name, arg, name in self.donate.names) for name, arg in sorted(kwargs.items())]
        return (
            [name for root, arg, _ in roots for name in names(root, arg)],
            jax.tree.leaves([arg for _, arg, donated in roots if donated]),
        )

    @property
    def home(self) -> Source:
        code = getattr(inspect.unwrap(self.fun), "__code__", None)
        return Source(code.co_filename, code.co_firstlineno) if code else Source()
