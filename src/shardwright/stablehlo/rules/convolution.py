"""Convolution. A *tap* is one position of the kernel along a spatial dimension."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from shardwright.core.ir import Dense, Op, Value, traits
from shardwright.core.rules import Index, Loop, Padding, Rule, Window, rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules.views import VIEWS, view_of
from shardwright.stablehlo.rules.windows import padding_of, steps_of
from shardwright.stablehlo.tables import TileKinds
from shardwright.stablehlo.targets import Workaround


class DimensionRoles(NamedTuple):
    """Which dimension of one of a convolution's tensors plays which role."""

    major: int  # the batch, or a kernel's output features
    feature: int  # the features, or a kernel's input features
    spatial: tuple[int, ...]

    @property
    def in_order(self) -> tuple[int, ...]:
        return (self.major, self.feature, *self.spatial)


class DimensionNumbers(NamedTuple):
    input: DimensionRoles
    kernel: DimensionRoles
    result: DimensionRoles


def dimension_numbers_of(op: Op) -> DimensionNumbers:
    """The roles of the dimensions of a convolution's three tensors."""
    return _parse_dimension_numbers(op.attr("dimension_numbers"))


@lru_cache(maxsize=256)
def _parse_dimension_numbers(text: str) -> DimensionNumbers:
    """Read `[b, 0, f]x[0, i, o]->[b, 0, f]`."""
    tensors = []
    for term in re.findall(r"\[(.*?)\]", text):
        labels = term.replace(" ", "").split(",")
        major, feature = "bf" if "b" in labels else "oi"
        spatial = tuple(labels.index(str(i)) for i in range(len(labels) - 2))
        tensors.append(DimensionRoles(labels.index(major), labels.index(feature), spatial))
    return DimensionNumbers(*tensors)


@rule("stablehlo.convolution", traits=[traits.OWN_KERNEL])
def convolution(op: Op) -> Rule:
    """Batch, output features and groups, for nothing; space, for halos. Input features and the kernel's extent leave
    a partial sum."""
    return _Convolution(op).rule()


class _SpatialDim(NamedTuple):
    """One spatial dimension: where the three tensors have it, and its loops."""

    in_input: int
    in_kernel: int
    in_result: int
    outputs: Loop
    taps: Loop
    tap_distance: int  # the kernel's dilation
    window: Window  # into the input


class _Convolution:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.dims = dimension_numbers_of(op)
        self.feature_groups: int = op.attr("feature_group_count")
        self.batch_groups: int = op.attr("batch_group_count")
        self.groups = Loop(self.feature_groups * self.batch_groups)  # at most one of the two is above 1
        self.spatial = self._spatial_dims()

    def _spatial_dims(self) -> list[_SpatialDim]:
        op = self.op
        rank = len(self.dims.input.spatial)
        strides = steps_of(op, "window_strides", rank)
        input_dilations = steps_of(op, "lhs_dilation", rank)
        kernel_dilations = steps_of(op, "rhs_dilation", rank)
        lines = view_of(op, 0).lines
        spatial = []
        for i, (low, high) in enumerate(padding_of(op, rank)):
            in_input, in_kernel, in_result = [roles.spatial[i] for roles in self.dims]
            outputs = Loop(op.result.shape[in_result], moves=True)
            taps = Loop(op.operands[1].shape[in_kernel], "sum", moves=True)
            terms = ((outputs, strides[i]), (taps, kernel_dilations[i]))
            window = Window(terms, lines[in_input], low, high, input_dilations[i], fill=0)
            spatial.append(_SpatialDim(in_input, in_kernel, in_result, outputs, taps, kernel_dilations[i], window))
        return spatial

    def rule(self) -> Rule:
        dims = self.dims
        w = self.op.operands[1]
        y = self.op.result
        batch = Loop(y.shape[dims.result.major])
        in_features = Loop(w.shape[dims.kernel.feature], "sum", even=self.feature_groups > 1)
        out_features = Loop(w.shape[dims.kernel.major] // self.groups.size)

        input: list[Index] = [None] * y.rank
        input[dims.input.major] = (self.groups, batch) if self.batch_groups > 1 else batch
        input[dims.input.feature] = (self.groups, in_features) if self.feature_groups > 1 else in_features
        kernel: list[Index] = [None] * y.rank
        kernel[dims.kernel.major] = (self.groups, out_features)
        kernel[dims.kernel.feature] = in_features
        result: list[Index] = [None] * y.rank
        result[dims.result.major] = batch
        result[dims.result.feature] = (self.groups, out_features)
        for dim in self.spatial:
            input[dim.in_input] = dim.window
            kernel[dim.in_kernel] = dim.taps
            result[dim.in_result] = dim.outputs

        flops = 2.0 * y.type.size * math.prod(w.shape) / max(w.shape[dims.kernel.major], 1)
        return Rule([input, kernel], [result], self.emit, masked=(0, 1), flops=flops, reads=(1, 1))

    def emit(self, local: Local) -> Sequence[Value]:
        """The kernel's padding is cut off, not zeroed: it would meet real inputs, which may be infinite.

        So devices whose tiles of the kernel have different numbers of real taps run different code.
        """
        real_taps = [_real_trips(local, dim.taps) for dim in self.spatial]
        return local.b.by_tile(real_taps, partial(self._emit_with_taps, local))

    def _emit_with_taps(self, local: Local, b: DeviceBuilder, real_taps: tuple[int, ...]) -> Sequence[Value]:
        """The code of the devices that have this many real taps along each spatial dimension."""
        (result_type,) = local.types
        if 0 in real_taps:
            return [b.full(0, result_type)]
        x, kernel = local.tiles
        padding = []
        for dim, taps in zip(self.spatial, real_taps, strict=True):
            low, high, dilation = local.padding[dim.window]
            high -= (kernel.shape[dim.in_kernel] - taps) * dim.tap_distance
            cut_low = cut_high = 0
            if b.target.needs(Workaround.NO_NEGATIVE_CONVOLUTION_PADDING):
                cut_low = max(-(low // dilation), 0)
                cut_high = max(-(high // dilation), 0)
            if cut_low + cut_high >= x.shape[dim.in_input]:
                return [b.full(0, result_type)]
            x = b.slice(x, dim.in_input, cut_low, x.shape[dim.in_input] - cut_high)
            kernel = b.slice(kernel, dim.in_kernel, 0, taps)
            padding.append(Padding(low + cut_low * dilation, high + cut_high * dilation, dilation))

        # Joining the halos makes a copy anyway, so padding it costs nothing more.
        has_halos = any(local.axes(dim.window) for dim in self.spatial)
        if has_halos and b.target.needs(Workaround.PAD_BEFORE_FILTER_GRADIENT):
            for i, dim in enumerate(self.spatial):
                is_filter_gradient = real_taps[i] > result_type.shape[dim.in_result]
                if is_filter_gradient and padding[i].dilation == 1:
                    x = b.pad(x, dim.in_input, padding[i].low, padding[i].high)
                    padding[i] = Padding()

        numbers = self.op.attr("dimension_numbers")
        if max(real_taps, default=1) == 1 and b.target.needs(Workaround.POINTWISE_CONVOLUTION_ORDER):
            x, numbers = self._order_input_like_result(b, x)
        attrs = self.op.attrs_with(
            dimension_numbers=numbers,
            padding=Dense.ints([(edges.low, edges.high) for edges in padding]) if padding else None,
            lhs_dilation=tuple(edges.dilation for edges in padding),
            feature_group_count=local.size(self.groups) if self.feature_groups > 1 else 1,
            batch_group_count=local.size(self.groups) if self.batch_groups > 1 else 1,
            **{VIEWS: None},
        )
        return b.emit(self.op.name, (x, kernel), local.types, attrs)

    def _order_input_like_result(self, b: DeviceBuilder, x: Value) -> tuple[Value, str]:
        """The input transposed, and the `dimension_numbers` that describe it."""
        source = dict(zip(self.dims.result.in_order, self.dims.input.in_order, strict=True))
        numbers = self.op.attr("dimension_numbers")
        input_term, _, result_term = re.findall(r"\[.*?\]", numbers)
        return b.transpose(x, [source[d] for d in range(x.rank)]), numbers.replace(input_term, result_term, 1)


def _real_trips(local: Local, loop: Loop) -> TileKinds[int]:
    """For each tile along `loop`, how many of its trips are not padding."""
    axes = local.axes(loop)
    size = local.size(loop)
    if not axes:
        return TileKinds((), [size], 0)
    full, rest = divmod(loop.size, size)
    short = int(rest > 0)
    return TileKinds.in_runs(axes, [(size, full), (rest, short), (0, count(axes) - full - short)])
