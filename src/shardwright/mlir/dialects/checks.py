"""What the dialects' definitions share: checks of types and shapes, and the commonest result types."""

from __future__ import annotations

from collections.abc import Iterable

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import INDEX, format_type
from shardwright.mlir.asm.places import Invalid


def expect_types(what: str, values: Iterable[Value], types: Iterable[Type]) -> None:
    """Refuse `values` unless they have just these types. The message calls them `what`."""
    given = [value.type for value in values]
    wanted = list(types)
    if given != wanted:
        raise Invalid(
            f"{what} must be ({', '.join(map(format_type, wanted))}), but are ({', '.join(map(format_type, given))})."
        )


def expect_shape(value: Value, shape: Iterable[int | None], why: str) -> None:
    """Refuse `value` unless it has this shape. An extent that is None or dynamic agrees with any."""
    wanted = tuple([DYNAMIC if size is None or size >= DYNAMIC else size for size in shape])
    if wanted == value.shape:  # This is the common case, and much quicker to test.
        return
    pairs = zip(value.shape, wanted, strict=False)
    if value.rank != len(wanted) or any(a != b and DYNAMIC not in (a, b) for a, b in pairs):
        raise Invalid(
            f"expected {format_type(value.type.with_shape(wanted))}, {why}, but found {format_type(value.type)}."
        )


# For `Syntax.infer`


def infer_index(_: Op) -> list[Type]:
    return [INDEX]


def infer_element(op: Op) -> list[Type]:
    """The result is one element of the first operand."""
    return [Type.scalar(op.operands[0].dtype)]


def infer_destination(op: Op) -> list[Type]:
    """The result is the second operand, with the first put into it."""
    return [op.operands[1].type]
