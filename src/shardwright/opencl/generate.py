"""Write a lane's program as an OpenCL kernel with sub-groups.

A vector is an array of names, so ops that only move elements cost nothing. dpas is shuffles and multiply-adds; where A
was loaded from a buffer that never changes, each lane reads it from there instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from shardwright.asm.literals import affine_map, array, evaluate, numpy_type
from shardwright.asm.places import Invalid, at, need
from shardwright.dialects.scalars import as_arith, is_scalar_op
from shardwright.dialects.vector import MOVING, combiner, moved
from shardwright.interpret.thread import fields
from shardwright.ir import Op, Region, Type, Value
from shardwright.ir.types import DYNAMIC, is_float
from shardwright.opencl.places import Window, buffer_of, places, scalar, shifted, term_array
from shardwright.opencl.scalars import PRELUDE, Term, constant, ctype, expression, rounded
from shardwright.opencl.source import Buffer, Source
from shardwright.tiles.descriptors import is_shared, value_of
from shardwright.tiles.kernel import Launch, argument_types
from shardwright.tiles.levels import native
from shardwright.tiles.thread import ACCESSES, HINTS, strides_of


class Generated(NamedTuple):
    """The kernel `run` takes the buffers, and then an int. That gets the number, from 1, of an op among `faults`."""

    text: str
    faults: Sequence[Op]
    written: set[str]


def generate(kernel: Op, launch: Launch, arrays: Sequence[np.ndarray]) -> Generated:
    """For buffers of the shapes of `arrays`, and for their scalars."""
    # Each round assumes what the one before found: which buffers change, and which carries differ between lanes.
    written, varying = set[str](), set[Value]()
    while True:
        generator = _Generator(launch, written, set(varying))
        found = generator.kernel(kernel, arrays)
        if (found.written, generator.varying) == (written, varying):
            return found
        written, varying = found.written, generator.varying


def _combining(kind: str, dtype: str) -> Op:
    value = Value(Type.scalar(dtype))
    return Op(combiner(kind, dtype), (value, value), (value,))


class _Generator:
    def __init__(self, launch: Launch, written: set[str], varying: set[Value]) -> None:
        self.varying = varying
        self.launch, self.c, self.values = launch, Source(launch.lanes, written), dict[Value, Any]()
        self.elsewhere: dict[Term, Callable[[int], str]] = {}  # how to read what another lane loaded
        self.turns: dict[Term, int] = {}

    def kernel(self, kernel: Op, arrays: Sequence[np.ndarray]) -> Generated:
        (body,), args, lanes = kernel.regions, list[Any](), self.launch.lanes
        with at(kernel):
            need(not body.returns, "an OpenCL kernel returns nothing. Store its results.")
            for i, (x, type) in enumerate(zip(arrays, argument_types(kernel), strict=True)):
                own = type.kind in ("memref", "*")
                args.append(Buffer(f"arg{i}", "__global", x.nbytes, x.shape) if own else self.constant(x, type))
            self.region(body, args + [self.allocate(v.type) for v in body.args[len(args) :]])
        self.c.line("")
        buffers = [f"__global char *restrict {arg.name}" for arg in args if isinstance(arg, Buffer)]
        head = f"__attribute__((intel_reqd_sub_group_size({lanes})))\n"
        # A subgroup is a row of the workgroup: the compiler does not know that get_sub_group_id is uniform.
        head += f"__attribute__((reqd_work_group_size({lanes}, {self.launch.subgroups}, 1)))\n"
        head += f"__kernel void run({', '.join([*buffers, '__global int *restrict fault'])}) {{"
        lines = [PRELUDE, head, *self.c.heading, "  const long lane = get_sub_group_local_id();", "  int failed = 0;"]
        lines += [*self.c.lines, "  if (failed) *fault = failed;", "}"]
        return Generated("\n".join(lines), self.c.faults, self.c.writes)

    def constant(self, x: np.ndarray, type: Type) -> np.ndarray:
        return term_array((constant(element, type.dtype) for element in x.flat), x.shape)

    def allocate(self, type: Type) -> Buffer:
        need(DYNAMIC not in type.shape, "OpenCL needs its size to be static.")
        size, space = type.size * numpy_type(type.dtype).itemsize, "__local" if is_shared(type) else "__private"
        self.c.heading.append(f"  {space} long {(name := self.c.name())}[{size // 8 + 1}];")
        return Buffer(name, space, size, type.shape)

    def region(self, region: Region, args: Sequence[Any]) -> list[Any]:
        self.values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            with at(op):
                made = self.op(op, [self.values[v] for v in op.operands])
            self.values.update(zip(op.results, made if isinstance(made, list) else [made], strict=False))
            self.c.settle()
        return [self.values[v] for v in region.returns]

    def op(self, op: Op, xs: list[Any]) -> Any:
        c, name, launch = self.c, op.name.partition(".")[2], self.launch
        if op.name in HINTS or name in ("init_nbarrier", "nbarrier_arrive"):
            whole = name != "init_nbarrier" or scalar(xs[1]).low == launch.subgroups
            return need(whole, "OpenCL has no barrier for some subgroups only. Let all take part.")
        if is_scalar_op(op.name) or op.name == "vector.fma":
            return self.pointwise(op, xs)
        if op.name in MOVING:
            return self.moving(op, xs)
        if op.name in ACCESSES:
            return self.access(op, xs)
        axis, subgroup = (
            "xyz".find(op.attr("dimension", "x")),
            Term("(long)get_local_id(1)", False, 0, launch.subgroups - 1),
        )
        known = {
            "block_id": Term(f"(long)get_group_id({axis})", False, 0, launch.workgroups[axis] - 1),
            "grid_dim": launch.workgroups[axis],
            "thread_id": (subgroup * launch.lanes + c.lane, 0, 0)[axis],
            "block_dim": (launch.subgroups * launch.lanes, 1, 1)[axis],
            **{
                "lane_id": c.lane,
                "subgroup_id": subgroup,
                "num_subgroups": launch.subgroups,
                "subgroup_size": launch.lanes,
            },
        }
        match name:
            case _ if name in known:
                return term_array([Term.of(known[name])], ())
            case "for" | "if":
                return self.control(op, xs)
            case "barrier" | "nbarrier_wait":
                need(not c.parted, "only some lanes get here. Let all of them reach it.")
                return c.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            case "dpas" | "shuffle" | "subgroup_reduce":
                need(not c.parted, "only some lanes get here. It needs all.")
                return getattr(self, name)(op, *xs)
            case "step":
                return self.constant(np.arange(op.result.type.size), op.result.type)
            case "constant_mask" | "create_mask":
                sizes = list(map(scalar, op.attr("mask_dim_sizes", xs)))
                tests = (
                    " && ".join(f"{i} < {n}" for i, n in zip(k, sizes, strict=True))
                    for k in np.ndindex(*op.result.shape)
                )
                return term_array((c.let("i1", test, any(n.varies for n in sizes)) for test in tests), op.result.shape)
            case "multi_reduction" | "reduction":
                dims, each = op.attr("reduction_dims", (0,)), _combining(op.attr("kind"), op.result.dtype)
                rows = np.moveaxis(xs[0], dims, range(len(dims))).reshape(-1, *op.result.shape)
                return reduce(
                    lambda *pair: self.pointwise(each, pair), [*xs[1:], *(rows[i, ...] for i in range(len(rows)))]
                )
            case "alloc" | "alloca":
                return self.allocate(op.result.type)
            case "dim" if scalar(xs[1]).low == scalar(xs[1]).high:
                return term_array([Term.of(xs[0].shape[int(scalar(xs[1]).low)])], ())
            case "convert_layout" | "cast" | "create_mem_desc" | "extract_aligned_pointer_as_index":
                return xs[0]
            case "create_tdesc":
                return Window(buffer_of(xs[0]), xs[1])
            case "update_offset":
                return xs[0]._replace(offsets=xs[0].offsets + xs[1])
            case "update_nd_offset":
                return shifted(xs[0], fields(op, xs)["const_offsets"])
            case "create_nd_tdesc":
                given, buffer = fields(op, xs), buffer_of(xs[0])
                shape = list(map(scalar, given["const_shape"] or buffer.shape))
                strides = list(map(scalar, given["const_strides"] or strides_of(buffer.shape)))
                return shifted(
                    Window(buffer, term_array([Term.of(0)] * len(shape), [-1]), shape, strides), given["const_offsets"]
                )
        raise Invalid("the OpenCL back end does not know this op. Run it in the simulator.")

    def pointwise(self, op: Op, xs: Sequence[Any]) -> Any:
        name, dtype = as_arith(op.name), op.result.dtype
        if not xs:
            return self.constant(
                array(op.attr("value")) if name == "constant" else np.array(op.attr("value")), op.result.type
            )
        if isinstance(xs[0], Buffer):
            need("cast" in name or "add" in name, "only casts and additions can be done to an address.")
            return xs[0]._replace(offset=sum(map(scalar, xs[1:]), xs[0].offset))

        def element(*args: Term) -> Term:
            x, y = args[0], args[-1]
            if name == "apply":
                map = affine_map(op.attr("map"))
                return Term.of(evaluate(map.results[0], args[: map.num_dims], args[map.num_dims :]))
            if dtype == "index" and name in ("addi", "subi", "muli"):
                return self.c.let(dtype, x + y if name == "addi" else x - y if name == "subi" else x * y)
            if dtype == "index" and name[:3] in ("div", "rem") and x.low >= 0 < y.low == y.high:
                return self.c.let(dtype, x // int(y.low) if name[:3] == "div" else x % int(y.low))
            return self.c.let(dtype, expression(op, list(args)), any(arg.varies for arg in args))

        return np.asarray(np.frompyfunc(element, len(xs), 1)(*xs), object)

    def moving(self, op: Op, xs: Sequence[Any]) -> np.ndarray:
        if None not in op.attr("static_position", ()):
            return moved(op, xs)
        given, dtype = fields(op, xs), op.result.dtype
        whole, position = given.get("into", xs[0]), list(map(scalar, given["static_position"]))
        index = sum(i * n for i, n in zip(position, strides_of(whole.shape[: len(position)]), strict=True))
        rows = whole.reshape(math.prod(whole.shape[: len(position)]), -1)
        if op.name == "vector.extract":
            return term_array((self.c.pick(dtype, list(column), Term.of(index)) for column in rows.T), op.result.shape)
        chosen = (
            f"{index} == {i} ? {new} : {old}"
            for i, row in enumerate(rows)
            for new, old in zip(xs[0].flat, row, strict=True)
        )
        return term_array((self.c.let(dtype, text) for text in chosen), whole.shape)

    def control(self, op: Op, xs: Sequence[Any]) -> list[Any]:
        """What a loop carries or a branch gives lives in variables. Of a descriptor, those are its offsets."""
        c, loop = self.c, op.name == "scf.for"
        low, *rest = map(scalar, xs[: 3 if loop else 1])
        parts = any(x.varies for x in (low, *rest))

        def terms(x: Any) -> np.ndarray:
            need(not isinstance(x, Buffer), "OpenCL cannot choose between buffers here. Choose between offsets.")
            return x.offsets if isinstance(x, Window) else x

        def variables(x: Any, value: Value) -> Any:
            dtype = "index" if isinstance(x, Window) else value.dtype
            self.varying.update([value] if parts or any(t.varies for t in terms(x).flat) else [])
            made = term_array((c.let(dtype, str(t), value in self.varying) for t in terms(x).flat), terms(x).shape)
            return x._replace(offsets=made) if isinstance(x, Window) else made

        def assign(new: Sequence[Any]) -> None:
            same = all(not isinstance(x, Window) or x[::2] == y[::2] for x, y in zip(new, held, strict=True))
            need(same, "a descriptor comes from different buffers here. Move one by offsets.")
            for x, y in zip(list(map(variables, new, op.results)), held, strict=True):
                c.line(" ".join(f"{to} = {term};" for term, to in zip(terms(x).flat, terms(y).flat, strict=True)))

        need(
            loop or all(v.type.kind in ("", "vector") for v in op.results),
            "a branch can give only scalars and vectors.",
        )
        held = list(map(variables, xs[3:] if loop else [np.full(v.shape, Term("0")) for v in op.results], op.results))
        if not loop:
            for head, region in zip((f"if ({low})", "else"), op.regions, strict=False):
                with c.block(head, parts):
                    assign(self.region(region, ()))
            return held
        (high, step), name = rest, c.name()
        exact = low.low == low.high and step.low == step.high > 0 and high.high < math.inf
        last = low.low + (high.high - 1 - low.low) // step.low * step.low if exact else high.high - 1
        counter = Term(name, parts, low.low, last)
        with c.block(f"for (long {name} = {low}; {name} < {high} && {step} > 0; {name} += {step})", parts):
            assign(self.region(op.regions[0], [term_array([counter], ()), *held]))
        return held

    def access(self, op: Op, xs: Sequence[Any]) -> Any:
        c, type, own = self.c, value_of(op), places(self.c, op, xs, self.c.lane)
        if op.name == "xegpu.atomic_rmw":

            def combined(x: Term, old: Term) -> str:
                return (
                    str(x)
                    if op.attr("kind") == "assign"
                    else expression(_combining(op.attr("kind"), type.dtype), [old, x])
                )

            pairs = zip(own, xs[2].flat, strict=True)
            return term_array((c.update(op, place, type.dtype, partial(combined, x)) for place, x in pairs), type.shape)
        if not op.results:
            return [c.store(op, place, type.dtype, x) for place, x in zip(own, xs[0].flat, strict=True)]  # type: ignore[func-returns-value]
        if (
            op.name != "xegpu.load_nd"
            or own[0].buffer.name in c.written
            or any(c.may_fail(place, type.dtype) for place in own)
        ):
            # A gather's mask may differ between lanes, and so may what each keeps in a buffer of its own.
            alike = op.name != "xegpu.load" and own[0].buffer.space != "__private"
            loads = (c.let(type.dtype, c.load(op, p, type.dtype), p.index.varies or not alike) for p in own)
            return term_array(loads, type.shape)
        # It is read where it is used.
        terms = [Term(c.load(op, place, type.dtype), True) for place in own]
        if not places(self.c, op, xs, Term.of(0))[0].index.varies:
            theirs = [places(self.c, op, xs, Term.of(lane)) for lane in range(c.lanes)]
            for slot, term in enumerate(terms):
                self.elsewhere[term] = lambda lane, slot=slot: c.load(op, theirs[lane][slot], type.dtype)  # type: ignore[misc]
        return term_array(terms, type.shape)

    def from_lane(self, x: Term, lane: Term | str) -> str:
        return f"sub_group_shuffle({x}, (uint)({lane}))"

    def dpas(self, op: Op, a: np.ndarray, b: np.ndarray, acc: np.ndarray | None = None) -> np.ndarray:
        dtype, (m, k), c = op.result.dtype, (op.result.type.size, b.size), self.c
        level = native((m, k), c.lanes)
        need(
            level and a.size * c.lanes == m * k,
            f"{c.lanes} lanes with {a.size} elements each do not hold an A of {m}x{k}.",
        )
        assert level
        lanes, slots = np.divmod(np.argsort(level.table().ravel()).reshape(m, k), a.size)
        sums, type = list(acc.flat) if acc is not None else [Term("0")] * m, ctype(dtype)
        for j, i in np.ndindex(k, m):
            x, lane = a.item(slots[i, j]), int(lanes[i, j])
            left = self.elsewhere[x](lane) if x in self.elsewhere else f"sub_group_broadcast({x}, {lane})"
            terms, turn = (
                f"({type}){left}, ({type}){b.flat[j]}, ({type}){sums[i]}",
                1 + max(self.turns.get(t, 0) for t in (sums[i], x, b.flat[j])),
            )
            sums[i] = c.step(
                turn, dtype, f"fma({terms})" if is_float(dtype) else f"{sums[i]} + ({type}){left} * {b.flat[j]}"
            )
            self.turns[sums[i]] = turn
        return term_array(
            (x if (text := rounded(str(x), dtype)) == str(x) else c.let(dtype, text) for x in sums), op.result.shape
        )

    def shuffle(self, op: Op, x: np.ndarray, offset: np.ndarray, width: np.ndarray) -> list[np.ndarray]:
        sign = {"xor": "lane ^", "up": "lane -", "down": "lane +"}.get(op.attr("mode"), "")
        other = self.c.let("index", f"{sign} {scalar(offset)}")
        valid = self.c.let("i1", f"{other} >= 0 && {other} < {scalar(width)} && {other} < {self.c.lanes}")
        got = (self.c.let(op.results[0].dtype, self.from_lane(own, f"{valid} ? {other} : lane")) for own in x.flat)
        return [term_array(got, x.shape), term_array([valid], ())]

    def subgroup_reduce(self, op: Op, x: np.ndarray) -> np.ndarray:
        size, stride, dtype = op.attr("cluster_size", self.c.lanes), op.attr("cluster_stride", 1), op.result.dtype
        need(
            size > 0 < stride and self.c.lanes % (size * stride) == 0,
            f"its clusters do not divide {self.c.lanes} lanes.",
        )
        first = self.c.lane - self.c.lane // stride % size * stride
        rows = (
            term_array((self.c.let(dtype, self.from_lane(own, first + i * stride)) for own in x.flat), x.shape)
            for i in range(size)
        )
        return reduce(lambda *pair: self.pointwise(_combining(op.attr("op"), dtype), pair), rows)
