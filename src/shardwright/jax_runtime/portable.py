"""A per-device module in a form that other versions of jaxlib read."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime import private
from shardwright.stablehlo.reader.parse import ops_named, parse

_OLDEST_VERSION = "1.15.0"  # The oldest jaxlib that we support reads this StableHLO.


def serialize_portable(text: str, for_older: bool) -> bytes:
    """A portable artifact for this StableHLO and later ones, or `for_older` for all that we support."""
    current = private.serialize_artifact(text, stablehlo.get_current_version())
    if not for_older:
        return current
    module = parse(current, "the plan")
    for op in ops_named(module.operation, "stablehlo.fma"):  # The oldest has none.
        with module.context, ir.InsertionPoint(op), op.location:
            x, y, z = op.operands
            op.result.replace_all_uses_with(stablehlo.add(stablehlo.multiply(x, y), z))
        op.erase()
    try:
        return private.serialize_artifact(module.operation.get_asm(enable_debug_info=True), _OLDEST_VERSION)
    except RuntimeError as error:
        raise ShardingError(
            f"The plan has an op that StableHLO {_OLDEST_VERSION} lacks: {error!s:.300}. Plan under JAX 0.10."
        ) from None
