"""`approx_max_k` and `approx_min_k`: the custom call ApproxTopK.

Its operands are the values, their indices, and the initial value of each. So a tile of the indices is global already.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Index, Loop, Rule, parallel
from shardwright.stablehlo.device import Local

_CONFIG = "mhlo.backend_config"
_READS = 4  # passes over the values, as for an exact top-k


def approx_top_k(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; the ranked one by gathering each device's best k."""
    key = _CONFIG if op.attr(_CONFIG) else "backend_config"
    config = dict(re.findall(r"(\w+) = ([\w.+-]+)", op.attr(key, "")))
    if "reduction_dim" not in config or "top_k" not in config:
        return []
    dim = int(config["reduction_dim"])
    k = int(config["top_k"])
    n = len(op.results)
    loops = parallel(op.operands[0].shape)
    # Otherwise the number of results depends on the size of the tile, or the caller has split the dimension already.
    gives_k = config.get("aggregate_to_topk") == "true" and config.get("reduction_input_size_override", "-1") == "-1"
    ranked = loops[dim] = Loop(loops[dim].size, whole=not gives_k, even=True, moves=True)
    kept: list[Index] = [None if loop is ranked else loop for loop in loops]

    def leaves_k(counts: dict[Loop, int]) -> bool:
        return ranked not in counts or ranked.size // counts[ranked] >= k

    emit = partial(_emit, key, dim, ranked)
    flops = op.operands[0].type.size * math.log2(2 * k)  # the comparisons that keep a heap of k
    return [Rule([loops] * n + [[]] * n, [kept] * n, emit, flops=flops, reads=(_READS,), allows=leaves_k)]


def _emit(key: str, dim: int, ranked: Loop, local: Local) -> Sequence[Value]:
    best = local.emit()
    axes = local.axes(ranked)
    if not axes:
        return best
    candidates = [local.b.all_gather(x, axes, dim) for x in best]
    # The second choice is exact, so that the recall stays what each device reached.
    exact = re.sub(r"recall_target = \S+", "recall_target = 1.0", local.op.attr(key))
    return local.emit([*candidates, *local.tiles[len(best) :]], **{key: exact})
