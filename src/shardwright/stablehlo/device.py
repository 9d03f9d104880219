"""The collectives and the index arithmetic that StableHLO's rules write their local programs with.

Besides the collectives of `core.ir.collectives` it adds `sw.axis_index`, which is the number of a device's tile.
The *members* of a collective are the devices that differ only along its `axes`. Without axes it does nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from typing import Self

import numpy as np

from shardwright.core import rules
from shardwright.core.ir import Scalar, Table, Type, Value
from shardwright.core.ir.collectives import KINDS
from shardwright.core.ir.types import bits, identity, index_dtype, is_complex, is_float, is_integer
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Axes, count, merge_axes
from shardwright.stablehlo.builder import Operand, StableHloBuilder
from shardwright.stablehlo.tables import Entries, Kind, TileKinds
from shardwright.stablehlo.targets import Workaround

# The collectives that users wrote themselves, inside a `shard_map`, with their kinds. They pass through as they are.
WRITTEN_COLLECTIVES = {f"stablehlo.{kind}": kind for kind in KINDS if kind != "permute"}
WRITTEN_COLLECTIVES |= {"stablehlo.collective_permute": "permute", "stablehlo.collective_broadcast": "permute"}
# In place of a reduction: all terms but one are zero bits, and the result has the bits of that one.
OWNER = "owner"
INDEX = Type((), "i32")


class DeviceBuilder(StableHloBuilder, TileBuilder):
    """`StableHloTileBuilder` completes it with what is built from these methods."""

    is_pricing = False  # whether the program will never run

    def for_pricing(self) -> Self:
        pricing = self.nested()
        pricing.is_pricing = True
        return pricing

    # What differs from device to device.

    def axis_index(self, axes: Axes) -> Value:
        """Which of the `count(axes)` tiles this device holds."""
        return self.once(("index", axes), lambda: self.op("sw.axis_index", (), INDEX, axes=merge_axes(axes)))

    def offset(self, axes: Axes, step: int) -> Value:
        """This device's tile number times `step`."""
        dtype = index_dtype(step * count(axes))

        def emit() -> Value:
            return self.multiply(self.convert(self.axis_index(axes), dtype), step)

        return self.once(("offset", axes, step), emit)

    def positions(self, axes: Axes, size: int, step: int | None = None) -> Value:
        """The global index of each element of a tile of `size`. Tiles start `step` apart, by default `size`."""
        inside = self.iota((size,), 0, index_dtype(size))
        if not axes:
            return inside
        offset = self.offset(axes, size if step is None else step)
        return self.once(("at", axes, size, step), lambda: self.add(inside, offset))

    def lookup(self, axes: Axes, entries: Entries) -> Value | int:
        """The entry for this device's tile, as a number if all agree."""
        if isinstance(entries, int):
            return entries

        def emit() -> Value:
            table = self.op("constant", (), Type((count(axes),), entries.dtype), value=entries)
            return self.reshape(self.window(table, 0, self.axis_index(axes), 1), ())

        return self.once((entries, axes), emit)

    def by_tile(
        self, dims: Sequence[TileKinds[Kind]], body: Callable[[Self, tuple[Kind, ...]], Iterable[Value]]
    ) -> tuple[Value, ...]:
        """Run static code for the kind of this device's tile along each of `dims`.

        Devices diverge, so `body` must not communicate.
        """

        def branch(kinds: tuple[Kind, ...], b: Self) -> Iterable[Value]:
            return body(b, kinds)

        index = None
        for dim in dims:
            number = self.lookup(dim.axes, dim.numbers)
            if isinstance(number, Value):
                index = self.add(self.multiply(index, len(dim.kinds)), number) if index else number
        branches = [partial(branch, kinds) for kinds in product(*[dim.kinds for dim in dims])]
        return self.case(index, branches) if index else tuple(branches[0](self))

    def mask_padding(self, x: Value, dim: int, axes: Axes, size: int, fill: Operand) -> Value:
        """Put `fill` where a dimension of global `size` has ended."""
        if x.shape[dim] * count(axes) == size:
            return x
        is_real = self.compare(self.positions(axes, x.shape[dim]), "LT", size)
        return self.select_along(dim, is_real, x, fill)

    def count_once(self, x: Value, axes: Axes, reduction: str) -> Value:
        """Make a value that is the same along `axes` partial over them."""
        if not axes or reduction in ("max", "min", "and", "or"):  # These do not mind a term that repeats.
            return x
        is_first = self.compare(self.axis_index(axes), "EQ", 0)
        return self.select(is_first, x, _neutral(reduction, x.dtype))

    # Collectives that only move elements.

    def all_gather(self, x: Value, axes: Axes, dim: int) -> Value:
        return self._move("sw.all_gather", x, x.type.with_dim(dim, x.shape[dim] * count(axes)), axes, dim=dim)

    def stack(self, x: Value, axes: Axes) -> Value:
        """Every member's `x`, along a new first dimension."""
        return self.all_gather(self.reshape(x, (1, *x.shape)), axes, 0)

    def all_to_all(self, x: Value, axes: Axes, split: int, concat: int) -> Value:
        """Cut dimension `split` into a piece for each member, and join those that arrive along `concat`."""
        members = count(axes)
        piece = x.type.with_dim(split, x.shape[split] // members)
        type = piece.with_dim(concat, piece.shape[concat] * members)
        if 1 not in piece.shape or x.rank == 1 or not self.target.needs(Workaround.FLAT_ALL_TO_ALL):
            return self._move("sw.all_to_all", x, type, axes, split=split, concat=concat)
        flat = self.reshape(self.pieces_first(x, split, members), (x.type.size,))
        arrived = self.reshape(self.all_to_all(flat, axes, 0, 0), (members, *piece.shape))
        return self.reshape(self.move_dim(arrived, 0, concat), type.shape)

    def all_to_all_together(self, xs: Sequence[Value], axes: Axes, dim: int) -> list[Value]:
        """Each of `xs` cut and joined again along `dim`. Those whose elements are equally wide share one all-to-all."""
        members = count(axes)
        by_word: dict[str, list[Value]] = defaultdict(list)
        for x in dict.fromkeys(xs):
            has_words = bits(x.dtype) >= 8 and x.dtype != "i1" and not is_complex(x.dtype)
            by_word[f"ui{bits(x.dtype)}" if has_words else x.dtype].append(x)
        arrived = {}
        for word, group in by_word.items():
            pieces = [self.pieces_first(self.bitcast(x, word), dim, members) for x in group]
            rows = self.concatenate([self.reshape(x, (members, x.type.size // members)) for x in pieces], 1)
            rows = self.reshape(self.all_to_all(self.reshape(rows, (rows.type.size,)), axes, 0, 0), rows.shape)
            start = 0
            for x, piece in zip(group, pieces, strict=True):
                stop = start + x.type.size // members
                joined = self.move_dim(self.reshape(self.slice(rows, 1, start, stop), piece.shape), 0, dim)
                arrived[x] = self.bitcast(self.reshape(joined, x.shape), x.dtype)
                start = stop
        return [arrived[x] for x in xs]

    def permute(self, x: Value, axes: Axes, pairs: Table, **attrs: object) -> Value:
        """Send along (from, to) pairs of tile numbers. A device that is sent nothing gets zero bits."""
        if self.may_diverge and axes and self.target.needs(Workaround.NO_PERMUTE_WHERE_DEVICES_DIVERGE):
            return self._permute_by_gathering(x, axes, pairs)
        return self._move("sw.permute", x, x.type, axes, pairs=pairs, **attrs)

    def _permute_by_gathering(self, x: Value, axes: Axes, pairs: Table) -> Value:
        """The zeros go after the last member's `x`."""
        members = count(axes)
        senders = np.full(members, members)
        senders[pairs.array()[:, 1]] = pairs.array()[:, 0]
        everyones = self.pad(self.stack(x, axes), 0, 0, 1, fill=0)
        return self.reshape(self.window(everyones, 0, self.lookup(axes, Table.of(senders)), 1), x.shape)

    def broadcast_from_first(self, x: Value, axes: Axes) -> Value:
        """The first member's `x`, with all its bits."""
        if not axes:
            return x
        has_zero = identity("sum", x.dtype) is not None
        term = x if has_zero else self.bitcast(x, f"ui{bits(x.dtype)}")
        return self.bitcast(self.all_reduce(self.count_once(term, axes, "sum"), axes, OWNER), x.dtype)

    def _move(self, name: str, x: Value, type: Type, axes: Axes, **attrs: object) -> Value:
        if not axes:
            return x
        if bits(x.dtype) >= 8:
            return self.op(name, (x,), type, axes=merge_axes(axes), **attrs)
        # XLA packs narrower elements, and its collectives cut only at whole bytes.
        wide = self.convert(x, "f16" if is_float(x.dtype) else "i8")
        moved = self._move(name, wide, Type(type.shape, wide.dtype), axes, **attrs)
        return self.convert(moved, x.dtype)

    # Collectives that reduce.

    def all_reduce(self, x: Value, axes: Axes, reduction: str) -> Value:
        return self._combine(x, axes, reduction, None)

    def reduce_scatter(self, x: Value, axes: Axes, reduction: str, dim: int) -> Value:
        return self._combine(x, axes, reduction, dim)

    def _combine(self, x: Value, axes: Axes, reduction: str, dim: int | None) -> Value:
        """A reduce-scatter along `dim`, or an all-reduce if that is None."""
        if not axes:
            return x
        if reduction == OWNER:
            return self._from_owners(x, axes, dim)
        if is_float(x.dtype) and bits(x.dtype) >= 16 and reduction in ("max", "min"):
            return self._extremum_with_nans(x, axes, reduction, dim)
        if not _has_collective(reduction, x.dtype):
            return self._move_and_reduce(x, axes, reduction, dim)
        if dim is None:
            return self.op("sw.all_reduce", (x,), x.type, axes=merge_axes(axes), reduction=reduction)
        type = x.type.with_dim(dim, x.shape[dim] // count(axes))
        return self.op("sw.reduce_scatter", (x,), type, axes=merge_axes(axes), reduction=reduction, dim=dim)

    def _move_and_reduce(self, x: Value, axes: Axes, reduction: str, dim: int | None) -> Value:
        if dim is None:
            terms = self.stack(x, axes)
        else:
            terms = self.all_to_all(self.pieces_first(x, dim, count(axes)), axes, 0, 0)
        return self.reduce_with(terms, (0,), reduction)

    def _extremum_with_nans(self, x: Value, axes: Axes, reduction: str, dim: int | None) -> Value:
        """The back ends' collectives lose a NaN in a maximum. Integers in the same order do not."""
        keys = self._flip_negatives(self.bitcast(x, f"i{bits(x.dtype)}"))
        keys = self.select(self.compare(x, "EQ", x), keys, _nan_key(reduction, keys.dtype))
        best = self._combine(keys, axes, reduction, dim)
        return self.bitcast(self._flip_negatives(best), x.dtype)

    def _flip_negatives(self, pattern: Value) -> Value:
        """Between a float's bits and an integer that sorts as the float does. It is its own inverse."""
        all_but_sign = (1 << (bits(pattern.dtype) - 1)) - 1
        flipped = self.binary("xor", pattern, all_but_sign)
        return self.select(self.compare(pattern, "LT", 0), flipped, pattern)

    def _from_owners(self, x: Value, axes: Axes, dim: int | None) -> Value:
        """The reduction OWNER, as a sum of integers. That is exact, and with a single term nothing is carried."""
        if is_complex(x.dtype):
            return self._complex_from_owners(x, axes, dim)
        if not is_float(x.dtype):
            return self._combine(x, axes, "sum", dim)
        pieces = count(axes) if dim == x.rank - 1 else 1
        if bits(x.dtype) == 16 and x.rank and x.shape[-1] % (2 * pieces) == 0:
            # NCCL has no 16-bit integers, and XLA would widen them. In pairs they take no more bytes.
            pairs = self.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2))
            words = self.op("bitcast_convert", (pairs,), Type(pairs.shape[:-1], "ui32"))
            words = self._combine(words, axes, "sum", dim)
            pairs = self.op("bitcast_convert", (words,), Type((*words.shape, 2), x.dtype))
            return self.reshape(pairs, (*words.shape[:-1], 2 * words.shape[-1]))
        patterns = self.bitcast(x, f"ui{bits(x.dtype)}")
        return self.bitcast(self._combine(patterns, axes, "sum", dim), x.dtype)

    def _complex_from_owners(self, x: Value, axes: Axes, dim: int | None) -> Value:
        """The real and imaginary parts travel together, along a new last dimension."""
        part_type = Type(x.shape, x.dtype.removeprefix("complex<").removesuffix(">"))
        parts = [self.reshape(self.op(name, (x,), part_type), (*x.shape, 1)) for name in ("real", "imag")]
        both = self._from_owners(self.concatenate(parts, x.rank), axes, dim)
        shape = both.shape[:-1]
        parts = [self.reshape(self.slice(both, x.rank, i, i + 1), shape) for i in range(2)]
        return self.op("complex", parts, Type(shape, x.dtype))

    def reduce_with(self, x: Value, dims: Iterable[int], reduction: str) -> Value:
        """Reduce `dims` of this device's tile alone."""
        init = self.full(_neutral(reduction, x.dtype), Type((), x.dtype))
        return self.reduce([x], [init], dims, self.combiner(reduction, x.dtype))[0]


# What the `local` function of a StableHLO rule gets.
Local = rules.Local[DeviceBuilder]


def _neutral(reduction: str, dtype: str) -> Scalar:
    neutral = identity(reduction, dtype)
    assert neutral is not None
    return neutral


def _has_collective(reduction: str, dtype: str) -> bool:
    """Whether the back ends' own collectives can reduce elements of this type in this way."""
    is_bitwise = reduction == "xor" or (is_integer(dtype) and reduction in ("and", "or"))
    is_narrow = bits(dtype) < (16 if is_float(dtype) else 8)
    return not is_bitwise and not is_narrow and (reduction == "sum" or not is_complex(dtype))


def _nan_key(reduction: str, dtype: str) -> int:
    """The integer that wins `reduction`. Read as a float, it is a NaN."""
    top = 1 << (bits(dtype) - 1)
    return top - 1 if reduction == "max" else -top
