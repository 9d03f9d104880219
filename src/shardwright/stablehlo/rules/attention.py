"""cuDNN's fused attention, forward and backward. It is split by batch and by heads.

Each head of the keys and values serves a *group* of the query's heads. Groups are cut only once every device is down to
one, and then the gradients of the keys and values are partial sums.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Value
from shardwright.core.ir.text import string_literal
from shardwright.core.rules import Index, Loop, Option, Rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.opaque import call_target, fallback, json_config, with_partial_results

ATTENTION = r"__cudnn\$fmha(ScaleBias)?Softmax(Dropout)?(Backward)?(F8)?"

_CONFIG = "cudnn_fmha_backend_config"


def attention(op: Op) -> list[Rule]:
    """Nothing for a call that lacks cuDNN's configuration."""
    return [_Attention(op).rule()] if _CONFIG in json_config(op) else []


class _Attention:
    """Operands are (batch, sequence, heads, width), or have the heads second. Results always have them second."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.config = json_config(op)[_CONFIG]
        target = call_target(op)
        self.has_bias = "Bias" in target
        self.is_backward = "Backward" in target
        self.is_fp8 = target.endswith("F8")
        self.is_packed = self.config.get("max_seg_per_batch", 1) > 1
        self.is_paged = self.config.get("is_paged_attention", False)

        matmul = "bmm1_grad_gemm1" if self.is_backward else "bmm1"
        self.heads_dim = int(self.config[f"{matmul}_dot_dimension_numbers"]["rhs_batch_dimensions"][1])
        self.sequence_dim = 3 - self.heads_dim
        query, key = op.operands[:2]
        self.bias = op.operands[5 if self.is_backward else 3] if self.has_bias else None

        # Packed segments are numbered through the whole batch. `jax_runtime.cudnn` splits it before they are.
        keeps_batch = self.is_packed or (self.bias is not None and self.bias.shape[0] not in (1, query.shape[0]))
        # Packed offsets count elements, so they need both kinds of heads split alike. Rounded gradients do not add up.
        keeps_groups = self.is_packed or (self.is_fp8 and self.is_backward)
        self.batch = Loop(query.shape[0], whole=keeps_batch, even=True)
        self.key_heads = Loop(key.shape[self.heads_dim], even=True)
        self.group = Loop(query.shape[self.heads_dim] // self.key_heads.size, whole=keeps_groups, even=True)
        self.heads = (self.key_heads, self.group)

    def rule(self) -> Rule:
        if reason := self._why_whole():
            return fallback(self.op, reason, self._flops())
        operands = self._operands()
        results = self._results()
        maxima = [i for i, indices in enumerate(results) if len(indices) == 4 and not any(indices)]
        return Rule(
            operands,
            results,
            self.emit,
            flops=self._flops(),
            reads=[1] * len(operands),
            allows_empty=True,
            review=partial(self._review, maxima if self.is_fp8 else ()) if self.is_backward or self.is_fp8 else None,
        )

    def _why_whole(self) -> str:
        if self.config.get("dropout_rate"):
            return "draws its dropout by the place in a tile, and would draw another if it were split"
        if self.op.attr("called_computations", "[]") != "[]":
            return "has a score_mod, which was traced for all of the batch and the heads"
        return ""

    def _flops(self) -> float:
        """Two matmuls forward and five backward, over the scores that the mask's shape does not rule out."""
        query, key, value = self.op.operands[:3]
        keys = key.shape[self.sequence_dim]
        if self.is_paged:
            keys *= self.op.operands[-1].shape[2]
        seen: float = min(self.config.get("sliding_window_length") or keys, keys)
        queries = query.shape[self.sequence_dim]
        if "CAUSAL" in self.config["mask_type"]:
            seen = min(seen, queries)
            seen -= seen * (seen - 1) / (2 * max(queries, 1))  # The first queries have fewer keys before them.
        widths = 3 * query.shape[3] + 2 * value.shape[3] if self.is_backward else query.shape[3] + value.shape[3]
        return 2.0 * self.batch.size * query.shape[self.heads_dim] * queries * seen * widths

    def _operands(self) -> list[list[Index]]:
        query = self._laid_out(self.batch, self.heads)
        # Any sequence's pages may lie anywhere in the pool.
        key = self._laid_out(None if self.is_paged else self.batch, self.key_heads)
        operands = [query, key, key]
        bias = [self._of_bias()] if self.has_bias else []
        if self.is_backward and self.is_fp8:
            operands += [query, query, self._of_statistics()]
        elif self.is_backward:
            operands += [self._of_statistics(), query, *bias, query]
        else:
            operands += bias
        # What follows are the scales of fp8; or else lengths, offsets and page tables, with a row for each sequence.
        for value in self.op.operands[len(operands) :]:
            operands.append(_whole(value) if self.is_fp8 else [self.batch, *_whole(value)[1:]])
        return operands

    def _results(self) -> list[list[Index]]:
        """The last is a workspace. With fp8, the largest magnitudes follow the main results."""
        main: list[list[Index]] = [[self.batch, self.heads, None, None]]
        if self.is_backward:
            main += [[self.batch, self.key_heads, None, None]] * 2
        results = list(main)
        for value in self.op.results[len(main) :]:
            if value.rank == 3:
                results.append(self._of_statistics())
            elif value.rank == 4 and self.has_bias:
                results.append(self._of_bias())
            else:
                results.append(_whole(value))
        return results

    def _laid_out(self, batch: Index, heads: Index) -> list[Index]:
        return [batch, heads, None, None] if self.heads_dim == 1 else [batch, None, heads, None]

    def _of_statistics(self) -> list[Index]:
        """The softmax's normalisers, which the forward pass saves. Packed, they have a row for each segment."""
        return [None if self.is_packed else self.batch, self.heads, None]

    def _of_bias(self) -> list[Index]:
        assert self.bias
        batch, heads = self.bias.shape[:2]
        return [self.batch if batch == self.batch.size else None, self.heads if heads > 1 else None, None, None]

    def _review(self, maxima: Sequence[int], option: Option) -> Option:
        *results, _ = with_partial_results(option, maxima).results
        return option._replace(results=(*results, option.results[-1]))  # Each device keeps its own workspace.

    def emit(self, local: Local) -> Sequence[Value]:
        """The kernel is set up for the shape of the scores, which its configuration states."""
        tiles = local.tiles
        config = json_config(self.op)
        scores = config[_CONFIG]["intermediate_tensor_shape"]["dimensions"]
        scores[0] = str(tiles[0].shape[0])
        scores[1] = str(tiles[0].shape[self.heads_dim])
        if self.is_packed and (axes := local.axes(self.key_heads)):
            tiles[-2:] = [local.b.binary("divide", offsets, count(axes)) for offsets in tiles[-2:]]
        return local.emit(tiles, backend_config=string_literal(json.dumps(config)))


def _whole(value: Value) -> list[Index]:
    return [None] * value.rank
