"""The linalg dialect's spelling and verifier. `structured` says what its ops mean."""

from __future__ import annotations

import re

from xdsl.ir.affine import AffineMap

from shardwright.core.ir import Builder, Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.kinds import KINDS, attribute, listed, word
from shardwright.mlir.asm.literals import INDEX, linear
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.printer import Writer, dictionary
from shardwright.mlir.asm.syntax import PIECES, SYNTAX, Parts, Piece, Scope, define, group
from shardwright.mlir.dialects.control import same_types
from shardwright.mlir.dialects.structured import CONTRACTIONS, FUNCTIONS, POINTWISE, WINDOWED, structure

_SHORT = "sw.short"  # The one op of a body that was written as `{ arith.addf }`.


def _tensors(op: Op) -> list[Type]:
    return [out.type for out in group(op, "outs") if out.type.kind == "tensor"]


def _verify(op: Op, scope: Scope) -> None:
    if (signature := op.signature()) in scope.checked:
        return
    scope.checked.add(signature)
    found = structure(op)
    need(len(found.maps) == len(op.operands), f"it has {len(op.operands)} operands and {len(found.maps)} maps.")
    for i, (exprs, value) in enumerate(zip(found.maps, op.operands, strict=True)):
        if len(exprs) != value.rank:
            need(False, f"operand {i} has {value.rank} dimensions, but its map has {len(exprs)} results.")
    sizes = [*found.sizes([value.shape for value in op.operands]), 2]
    for i, (exprs, value) in enumerate(zip(found.maps, op.operands, strict=True)):
        for dim, terms in enumerate(map(linear, exprs)):
            if terms and all(0 < sizes[d] < DYNAMIC for d in terms):
                last = sum(c * (sizes[d] - 1) for d, c in terms.items() if c > 0 or d < 0)
                if last >= value.shape[dim]:
                    need(False, f"the loops reach index {last} in dimension {dim} of operand {i}, which is too short.")
    if op.regions:
        elements = [Type.scalar(value.dtype) for value in op.operands]
        same_types("its body's arguments", found.body.args, elements)
        same_types("the values that it yields", found.body.returns, elements[-found.outs :])
    same_types("its results", op.results, _tensors(op))


def _completed(op: Op) -> Op:
    found, attrs = structure(op), op.attrs
    if "indexing_maps" in SYNTAX[op.name].kinds:
        attrs = op.attrs_with(indexing_maps=tuple(str(AffineMap(len(found.reductions), 0, m)) for m in found.maps))
    return Op(op.name, op.operands, op.results, attrs, (found.body,))


def _verify_softmax(op: Op, _: Scope) -> None:
    need(len(op.operands) == 2 and op.operands[0].shape == op.operands[1].shape, "it needs one in and one like out.")
    need(0 <= op.attr("dimension") < op.operands[0].rank, "its dimension is not one of the operand's. Count from 0.")
    same_types("its results", op.results, _tensors(op))


def _verify_index(op: Op, scope: Scope) -> None:
    owners = [around for around in scope.around if around.name in STRUCTURED]
    need(owners, "it must be inside the body of a linalg op.")
    need(0 <= op.attr("dim") < len(structure(owners[-1]).reductions), "the op around it has no such loop.")


def _parse_short(reader: Reader, parts: Parts) -> None:
    if reader.accept("{"):
        name, inner = reader.take(), Parts()
        reader.attributes(SYNTAX.get(name), inner)
        reader.require("}")
        parts.attrs[_SHORT] = name, tuple(inner.attrs.items())


def _show_short(writer: Writer, op: Op) -> str:
    if not op.attr(_SHORT):
        return ""
    inner = op.regions[0].ops[0]
    attrs = dictionary(writer.entries(inner, SYNTAX.get(inner.name), dict(inner.attrs)))
    return f"{{ {inner.name} {attrs}{attrs and ' '}}}"


def _parse_body(reader: Reader, parts: Parts) -> None:
    if _SHORT not in parts.attrs:
        parts.regions = list(filter(None, [reader.region(reader.listed("(", reader.argument), "linalg.yield")]))
        return
    name, attrs = parts.attrs[_SHORT]
    types = [Type.scalar(value.dtype) for key in ("ins", "outs") for value in parts.groups.get(key, ())]
    need(types, "it has no outs. Give it one.")
    order = slice(None, None, -1) if "dimensions" in parts.attrs else slice(-1)
    parts.regions = [Builder().region(types, lambda b, *args: b.emit(name, args[order], types[-1:], attrs))]


def _show_body(writer: Writer, op: Op) -> str:
    if op.attr(_SHORT):
        return ""
    return f"({', '.join(writer.declare(op.regions[0]))}) {writer.region(op, 0, SYNTAX[op.name])}"


def _iterators(text: str) -> tuple[str, ...]:
    return tuple(re.findall("parallel|reduction", text))


def _enum(name: str, words: str) -> None:
    kind = word(f"#linalg.{name}<{{}}>", words)
    KINDS[name] = attribute(kind.read, kind.write)


_enum("type_fn", "cast_signed cast_unsigned")
for _name in ("elementwise_kind", "unary_fn", "binary_fn"):
    _enum(_name, FUNCTIONS)
KINDS["iterators"] = attribute(_iterators, lambda kinds: listed(f"#linalg.iterator_type<{k}>" for k in kinds))._replace(
    custom=lambda kinds: listed(f'"{kind}"' for kind in kinds)
)
PIECES |= {
    "short": Piece(_parse_short, _show_short),
    "body": Piece(_parse_body, _show_body),
    "more": Piece(lambda reader, parts: reader.attributes(None, parts), lambda *_: ""),
}

_OPERANDS = "?( ins ~( %ins* : T(ins) ) )? outs ~( %outs* : T(outs) )"
_RESULTS = "?( -> T(=) )?"
_MAPS = "?( indexing_maps = $indexing_maps:maps )?"
_ANY = {"results": None, "terminator": "linalg.yield", "verify": _verify}
_HIDDEN = {**_ANY, "completed": _completed}


def _named(names: str, before: str = "", more: str = "") -> None:
    define("linalg", names, f"{before} {{}} {_OPERANDS} {_RESULTS}", more=more, segments="ins outs", **_HIDDEN)


_MAPPED = "matmul batch_matmul batch_reduce_matmul contract"
_named(" ".join([*CONTRACTIONS, POINTWISE]))
_named("copy matmul_transpose_a matmul_transpose_b", more="$cast:type_fn")
_named(_MAPPED, _MAPS, "$cast:type_fn")
_named(WINDOWED, more="$strides:typed $dilations:typed")
_named("elementwise", f"kind ~= ~$kind:elementwise_kind {_MAPS}")
_named("elemwise_unary", more="$fun:unary_fn $cast:type_fn")
_named("elemwise_binary", more="$fun:binary_fn $cast:type_fn")
define("linalg", "transpose", f"{_OPERANDS} permutation = $permutation:i64s {{}}", infer=_tensors, **_HIDDEN)
define("linalg", "broadcast", f"{_OPERANDS} dimensions = $dimensions:i64s {{}}", infer=_tensors, **_HIDDEN)
define("linalg", "reduce", f"<short> {_OPERANDS} dimensions = $dimensions:i64s {{}} <body>", infer=_tensors, **_ANY)
define("linalg", "map", f"<short> {_OPERANDS} {{}} <body>", infer=_tensors, **_ANY)
define(
    "linalg",
    "generic",
    f"{{}} {_OPERANDS} ?( attrs = <more> )? R {_RESULTS}",
    more="$indexing_maps:maps! $iterator_types:iterators!",
    segments="ins outs",
    **_ANY,
)
STRUCTURED = frozenset(name for name, syntax in SYNTAX.items() if syntax.verify is _verify)
define(
    "linalg",
    "softmax",
    f"{{}} dimension ~( $dimension:i64 ) {_OPERANDS} {_RESULTS}",
    results=None,
    verify=_verify_softmax,
)
define("linalg", "index", "$dim:i64 {} : T(=)", infer=lambda _: [INDEX], verify=_verify_index)
