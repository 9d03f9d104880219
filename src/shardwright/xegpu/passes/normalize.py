"""Bring a kernel into the form that the passes expect, without changing what it does.

Descriptors no longer move: each access has its own offsets, and a loop carries those. A load gives one block of two
dimensions, and a gather takes its buffer directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from shardwright.core.ir import Attrs, Op, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import SYNTAX, assembled, group, mixed
from shardwright.mlir.dialects.shard import each_dim
from shardwright.mlir.dialects.vector import vector
from shardwright.xegpu.descriptors import TENSOR_DESC, descriptor, descriptor_of, order_of, width
from shardwright.xegpu.kernel import RESULT, source_of
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.passes.propagate import transposed
from shardwright.xegpu.passes.rewriter import KernelBuilder, Rewriter

_LISTS = ("const_offsets", "const_shape", "const_strides")


class Base(NamedTuple):
    """What of a descriptor does not move. `given` has its buffer, and for a block the `_LISTS`, of these `lengths`."""

    given: tuple[Any, ...]
    lengths: tuple[int, ...] = ()
    attrs: Attrs = ()


class Plain(Rewriter):
    """A descriptor's parts are its offsets. A region also hands on what differs between the bases that may reach it."""

    def __init__(self) -> None:
        super().__init__()
        self.bases: dict[Value, Base] = {}
        self.differing: set[tuple[Value, int]] = set()  # a descriptor, and a place in its base
        self.handed_on = set(self.differing)
        self.numbers: dict[Value, Extent] = {}
        self.blocks: dict[Value, list[Value]] = {}  # of a load with array_length
        self.unpacked: dict[Value, Value] = {}

    def function(self, function: Op, **attrs: object) -> Op:
        """Each round hands on what the one before found to differ."""
        while True:
            made = super().function(function, **attrs)
            if self.handed_on == self.differing:
                return made
            self.bases, self.handed_on = {}, set(self.differing)

    def enter(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        super().enter(b, args)
        for arg in args:
            if arg.type.kind == TENSOR_DESC:
                own = descriptor(arg.type)
                need(not own.scattered and own.array_length == 1, "make this descriptor inside the kernel.")
                self.bases[arg], self.parts[arg] = Base((arg,)), self.offsets(b, [0] * arg.rank)
        return tuple(args)

    def base(self, b: KernelBuilder, value: Value) -> Value:
        """A block descriptor without its last offsets, or a gather's buffer."""
        (source, *rest), lengths, attrs = own = self.bases[value]
        if not lengths:
            return source
        lists = {key: part for key, part in zip(_LISTS, each_dim(rest, lengths), strict=True) if part}
        type = descriptor(value.type)._replace(array_length=1).type
        return b.once((own, type), lambda: b.put("xegpu.create_nd_tdesc", type, source=source, **lists, **dict(attrs)))

    def offsets(self, b: KernelBuilder, extents: Sequence[Extent]) -> list[Value]:
        values = list(map(b.number, extents))
        self.numbers.update(zip(values, extents, strict=True))
        return values

    def carried(self, b: KernelBuilder, value: Value, like: Value) -> list[Value]:
        if not (own := self.bases.get(value)):
            return self.parts[value]
        first = self.bases.setdefault(like, own)
        need(
            (own.lengths, own.given[0].type) == (first.lengths, first.given[0].type),
            "a descriptor comes from buffers of different types here. Cast them to one.",
        )
        self.differing.update((like, i) for i, x in enumerate(own.given) if x != first.given[i])
        return [b.number(x) for i, x in enumerate(own.given) if (like, i) in self.handed_on] + self.parts[value]

    def bind(self, value: Value, like: Value, parts: Sequence[Value]) -> None:
        rest = iter(parts)
        if own := self.bases.get(like):
            given = tuple(next(rest) if (like, i) in self.handed_on else x for i, x in enumerate(own.given))
            self.bases[value] = own._replace(given=given)
        self.parts[value] = list(rest)

    def scf_while(self, b: KernelBuilder, op: Op) -> None:
        super().scf_while(b, op)
        # What its test makes cannot be seen from its body.
        hidden = {v for inner in b.ops[-1].regions[0].ops for v in inner.results} | set(b.ops[-1].regions[0].args)
        passed = zip(op.regions[1].args, map(self.bases.get, op.regions[0].returns[1:]), strict=True)
        self.differing.update((arg, i) for arg, own in passed if own for i, x in enumerate(own.given) if x in hidden)

    def other(self, b: KernelBuilder, op: Op) -> None:
        need(
            self.bases.keys().isdisjoint(op.operands),
            "it takes a descriptor, which cannot be distributed. Pass its buffer.",
        )
        self.parts.update(
            (old, [new]) for old, new in zip(op.results, b.again(op, map(self.one, op.operands)), strict=True)
        )

    def given(self, op: Op) -> dict[str, Any]:
        own = op.with_operands(map(self.one, op.operands))
        groups = SYNTAX[op.name].groups
        return dict(op.attrs) | {k: mixed(own, k) if kind == "mixed" else group(own, k) for k, kind in groups.items()}

    def describe(self, b: KernelBuilder, value: Value, base: Base, offsets: Sequence[Extent]) -> None:
        self.bases[value] = base
        made = self.base(b, value)  # Here, and not in the loop that uses it.
        self.parts[value] = [made] if value in self.unused else self.offsets(b, offsets)

    def xegpu_create_nd_tdesc(self, b: KernelBuilder, op: Op) -> None:
        given, rank = self.given(op), op.result.rank
        offsets, shape, strides = (given[key] for key in _LISTS)
        lists = offsets[:-rank] and offsets[:-rank] + [0] * rank, shape, strides
        attrs = op.attrs_with(**dict.fromkeys(_LISTS))
        base = Base((*given["source"], *chain(*lists)), tuple(map(len, lists)), attrs)
        self.describe(b, op.result, base, offsets[-rank:] or [0] * rank)

    def corner(self, b: KernelBuilder, op: Op) -> list[Extent]:
        (source,), own = group(op, "source"), self.given(op)["const_offsets"]
        old = [self.numbers.get(x, x) for x in self.parts[source]]
        return [b.folded("addi", x, y) for x, y in zip(old, own or [0] * len(old), strict=True)]

    def xegpu_update_nd_offset(self, b: KernelBuilder, op: Op) -> None:
        self.describe(b, op.result, self.bases[op.operands[0]], self.corner(b, op))

    def xegpu_store_nd(self, b: KernelBuilder, op: Op) -> None:
        b.do(
            op.name,
            **self.given(op) | {"source": self.base(b, source_of(op)), "const_offsets": self.corner(b, op)},
        )

    xegpu_prefetch_nd = xegpu_store_nd

    def xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        own, type, corner = descriptor(op.operands[0].type), op.result.type, self.corner(b, op)
        shape, blocks = [own.shape[d] for d in order_of(op, len(own.shape))], []
        said = [op.attr("layout"), op.attr(RESULT) and Layout.parse(op.attr(RESULT))]
        said.append(own.layout and transposed(own.layout, order_of(op, len(shape))))
        layout = next((found for found in said if found and found.rank == len(shape)), None)
        given = dict(op.attrs_with(packed=None, layout=layout, **{RESULT: None}), source=self.base(b, op.operands[0]))
        for i in range(own.array_length):
            at = [*corner[:-1], b.folded("addi", corner[-1], i * own.shape[-1])]
            blocks.append(x := b.put(op.name, type.with_shape(shape), **given | {"const_offsets": at}))
            if op.attr("packed"):
                rows = b.put("vector.shape_cast", type.with_shape((type.shape[-3], type.shape[-1], shape[1])), x=x)
                blocks[-1] = b.put("vector.transpose", type.with_shape(type.shape[-3:]), x=rows, permutation=(0, 2, 1))
                self.unpacked[blocks[-1]] = x
        result = blocks[0] if len(blocks) == 1 else b.number(0, type)
        for i, block in enumerate(blocks if len(blocks) > 1 else ()):
            result = b.put("vector.insert", type, x=block, into=result, static_position=[i])
        self.parts[op.result], self.blocks[result] = [result], blocks if len(blocks) > 1 else []

    def vector_extract(self, b: KernelBuilder, op: Op) -> None:
        blocks, position = self.blocks.get(self.one(op.operands[0])), op.attr("static_position")
        if blocks and len(position) == 1 and position[0] is not None:
            self.parts[op.result] = [blocks[position[0]]]
        else:
            self.other(b, op)

    def xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        a, x, *acc = map(self.one, op.operands)
        if x.rank == 3 and x not in self.unpacked:
            (k, n, v), dtype = x.shape, x.dtype
            rows = b.put("vector.transpose", vector((k, v, n), dtype), x=x, permutation=(0, 2, 1))
            x = b.put("vector.shape_cast", vector((k * v, n), dtype), x=rows)
        self.parts[op.result] = list(b.again(op, (a, self.unpacked.get(x, x), *acc)))

    def xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.bases[op.result], self.parts[op.result] = Base((self.one(op.operands[0]),)), self.parts[op.operands[1]]

    def xegpu_update_offset(self, b: KernelBuilder, op: Op) -> None:
        x, y = map(self.one, op.operands)
        self.bases[op.result], self.parts[op.result] = (
            self.bases[op.operands[0]],
            [b.put("arith.addi", x.type, x=x, y=y)],
        )

    def xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        (source,), given = group(op, "source"), self.given(op)
        if own := descriptor_of(op):
            given |= {
                "source": self.base(b, source),
                "offsets": self.one(source),
                "layout": op.attr("layout", own.layout),
            }
            if op.name == "xegpu.atomic_rmw":
                type = own._replace(layout=None).type
                given["source"] = b.put(
                    "xegpu.create_tdesc", type, source=given["source"], offsets=given.pop("offsets")
                )
            elif op.name == "xegpu.prefetch":
                given |= {
                    "offset_align_byte": None if given["source"].rank else width(own.dtype) // 8,
                    "layout": None,
                }
            elif own.chunk_size > 1:
                given["chunk_size"] = own.chunk_size
        operands, attrs = assembled(op.name, given)
        made = b.emit(op.name, operands, [v.type for v in op.results], attrs)
        self.parts.update((old, [new]) for old, new in zip(op.results, made, strict=True))

    xegpu_store = xegpu_prefetch = xegpu_atomic_rmw = xegpu_load
