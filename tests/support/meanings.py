"""What StableHLO's ops compute on one device, in NumPy. Each takes the op and its operands, and gives its results."""

import re
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from shardwright.core.ir import Table
from shardwright.core.ir.types import DTYPES, bits, is_float, is_integer
from shardwright.stablehlo.rules.convolution import dimension_numbers_of
from shardwright.stablehlo.rules.indexing import Indexing

MEANINGS = {}


def meaning(*names):
    def register(function):
        MEANINGS.update({name if "." in name else f"stablehlo.{name}": function for name in names})
        return function

    return register


def on_elements(region, *arrays):
    """A region of scalars, for all elements of `arrays` at once."""
    values = dict(zip(region.args, arrays, strict=True))
    for op in region.ops:
        values[op.result] = MEANINGS[op.name](op, *[values[v] for v in op.operands])
    shape = arrays[0].shape
    return [values[v] if values[v].shape == shape else np.broadcast_to(values[v], shape) for v in region.returns]


def _native(x):
    """In a type that NumPy computes with."""
    if x.dtype.isbuiltin == 1:
        return x
    return x.astype(np.int32 if "int" in x.dtype.name else np.float32)


def _divide(x, y):
    if x.dtype.kind not in "iu":
        return x / y
    return (x - np.fmod(x, y)) // y


def _shift_right_logical(x, y):
    unsigned = f"u{x.itemsize}"
    return x.view(unsigned) >> y.view(unsigned)


_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("abs", "add", "subtract", "multiply", "maximum", "minimum")},
    **{name: getattr(np, name) for name in ("sign", "real", "imag", "floor")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "negate": np.negative,
    "popcnt": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "divide": _divide,
    "remainder": np.fmod,
    "sine": np.sin,
    "cosine": np.cos,
    "exponential": np.exp,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": _shift_right_logical,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


@meaning(*_ELEMENTWISE)
def elementwise(op, *operands):
    result = _ELEMENTWISE[op.name.removeprefix("stablehlo.")](*map(_native, operands))
    return np.asarray(result).astype(DTYPES[op.result.dtype], copy=False)


@meaning("convert")
def convert(op, x):
    if x.dtype.kind == "c" and not op.result.dtype.startswith("complex"):
        x = x.real
    x = _native(x)
    if x.dtype.kind == "f" and is_integer(op.result.dtype):
        x = np.where(np.isnan(x), 0, x)  # NumPy leaves that to the processor, and XLA gives 0.
    return x.astype(DTYPES[op.result.dtype])


@meaning("complex")
def from_parts(op, real, imag):
    return np.stack([real, imag], -1).view(DTYPES[op.result.dtype])[..., 0]


@meaning("bitcast_convert")
def bitcast(op, x):
    dtype = DTYPES[op.result.dtype]
    if bits(op.operands[0].dtype) == bits(op.result.dtype):
        return np.asarray(x).view(dtype)
    return np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(op.result.shape)


def _total_order(x):
    pattern = np.asarray(_native(x), np.float64).view(np.int64)
    return np.where(pattern < 0, pattern ^ np.iinfo(np.int64).max, pattern)


@meaning("compare")
def compare(op, x, y):
    ordered = _total_order if "TOTALORDER" in op.attr("compare_type", "") else _native
    return np.asarray(_COMPARISONS[op.attr("comparison_direction")[-3:-1]](ordered(x), ordered(y)))


@meaning("select")
def select(op, mask, x, y):
    return np.where(mask, x, y)


@meaning("constant", "sdy.constant")
def constant(op):
    value = op.attr("value")
    return value.array().astype(DTYPES[value.dtype]) if isinstance(value, Table) else _literal(value)


@cache
def _literal(dense):
    dtype, text = DTYPES[dense.type.dtype], dense.text.removeprefix("dense<").removesuffix(">")

    def element(word, dtype=dtype):
        if word.startswith("0x"):
            return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
        if word.startswith("("):
            return complex(*(element(part.strip(), np.finfo(dtype).dtype) for part in word[1:-1].split(",")))
        return word == "true" if dtype.kind == "b" else int(word) if is_integer(dense.type.dtype) else float(word)

    if text.startswith('"'):
        elements = np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    else:
        elements = np.array([element(word) for word in re.findall(r"\(.*?\)|[\w.+-]+", text)], dtype)
    return np.resize(elements, dense.type.shape)


@meaning("iota")
def iota(op):
    return convert(op, np.indices(op.result.shape)[op.attr("iota_dimension")])


@meaning("broadcast_in_dim")
def broadcast(op, x):
    dims, shape = op.attr("broadcast_dimensions"), op.result.shape
    sizes, result = dict(zip(dims, x.shape, strict=True)), np.empty(shape, x.dtype)
    in_order = x.transpose(sorted(range(x.ndim), key=dims.__getitem__))
    result[...] = in_order.reshape([sizes.get(d, 1) for d in range(len(shape))])
    return result


@meaning("reshape")
def reshape(op, x):
    return x.reshape(op.result.shape)


@meaning("transpose")
def transpose(op, x):
    return x.transpose(op.attr("permutation"))


@meaning("reverse")
def reverse(op, x):
    return np.flip(x, op.attr("dimensions"))


@meaning("concatenate")
def concatenate(op, *parts):
    return np.concatenate(parts, op.attr("dimension"))


@meaning("slice")
def static_slice(op, x):
    return x[(*map(slice, op.attr("start_indices"), op.attr("limit_indices"), op.attr("strides")), ...)]


def _padded(x, fill, lows, highs, steps):
    spans = [max((size - 1) * step + 1, 0) for size, step in zip(x.shape, steps, strict=True)]
    starts = [max(low, 0) for low in lows]
    wide = np.empty([s + span + max(high, 0) for s, span, high in zip(starts, spans, highs, strict=True)], x.dtype)
    wide[...] = fill
    wide[tuple(slice(s, s + span, step) for s, span, step in zip(starts, spans, steps, strict=True))] = x
    kept = (slice(s - low, s + span + high) for s, span, low, high in zip(starts, spans, lows, highs, strict=True))
    return wide[(*kept, ...)]


@meaning("pad")
def pad(op, x, fill):
    steps = [between + 1 for between in op.attr("interior_padding")]
    return _padded(x, fill, op.attr("edge_padding_low"), op.attr("edge_padding_high"), steps)


def _block(x, starts, sizes):
    firsts = [min(max(int(start), 0), whole - size) for start, size, whole in zip(starts, sizes, x.shape, strict=True)]
    return (*(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)), ...)


@meaning("dynamic_slice")
def dynamic_slice(op, x, *starts):
    return x[_block(x, starts, op.result.shape)]


@meaning("dynamic_update_slice")
def dynamic_update_slice(op, x, update, *starts):
    x = np.array(x)
    x[_block(x, starts, update.shape)] = update
    return x


def _addresses(dims, indices):
    """For each element of the block: its index into each dimension of the operand, and whether its window fits."""
    grid = np.indices(dims.block.shape)
    batch = dict(zip(dims.batch, (grid[p] for p in range(dims.block.rank) if p not in dims.window), strict=True))
    indices = _native(indices).astype(np.int64)
    indices = indices[..., None] if dims.vector_dim == indices.ndim else indices
    fits, addresses = np.ones(dims.block.shape, bool), []
    for d, size in enumerate(dims.operand.shape):
        start = np.zeros(dims.block.shape, np.int64)
        if d in dims.indexed:
            start += indices[tuple(batch.get(i, dims.indexed.index(d)) for i in range(indices.ndim))]
        elif d in dims.batching:
            start += batch[dims.indices_batching[dims.batching.index(d)]]
        clamped = start.clip(0, size - dims.sizes[d])
        fits &= clamped == start
        addresses.append(clamped + grid[dims.window_of[d]] if d in dims.window_of else clamped)
    return addresses, fits


@meaning("gather")
def gather(op, x, indices):
    if op.attr("indices_are_sorted"):
        vectors = np.moveaxis(indices, Indexing(op).vector_dim, -1).reshape(-1, len(Indexing(op).indexed)).tolist()
        assert vectors == sorted(vectors), "the indices are said to be sorted, and are not"
    if not (x.size and op.result.type.size):
        return np.zeros(op.result.shape, x.dtype)
    return np.broadcast_to(x[tuple(_addresses(Indexing(op), indices)[0])], op.result.shape)


@meaning("scatter")
def scatter(op, x, indices, updates):
    if not (x.size and updates.size):
        return x
    addresses, fits = _addresses(Indexing(op), indices)
    places = np.broadcast_to(np.ravel_multi_index(addresses, x.shape), fits.shape)[fits]
    flat, updates = x.flatten(), updates[fits]
    while places.size:
        distinct, firsts = np.unique(places, return_index=True)
        flat[distinct] = on_elements(op.regions[0], flat[distinct], updates[firsts])[0]
        places, updates = np.delete(places, firsts), np.delete(updates, firsts)
    return flat.reshape(x.shape)


def _folded(op, arrays, inits, dims):
    """Neighbours are combined in pairs, so the order stays."""
    shape, count = op.results[0].shape, int(np.prod([arrays[0].shape[d] for d in dims]))
    rows = [
        np.concatenate(
            [np.broadcast_to(init, (1, *shape)), np.moveaxis(x, dims, range(len(dims))).reshape(count, *shape)]
        )
        for x, init in zip(arrays, inits, strict=True)
    ]
    while (size := len(rows[0])) > 1:
        pairs = on_elements(op.regions[0], *(x[: size - 1 : 2] for x in rows), *(x[1::2] for x in rows))
        rows = [np.concatenate([pair, x[size - size % 2 :]]) for pair, x in zip(pairs, rows, strict=True)]
    return [x[0, ...] for x in rows]


@meaning("reduce")
def reduce(op, *operands):
    n = len(op.results)
    return _folded(op, operands[:n], operands[n:], op.attr("dimensions"))


def _windows(x, fill, op, sizes, attributes, lead=0):
    """The dimensions of `x`, counting windows, and then those of a window. The first `lead` have no windows."""
    ones = [1] * len(sizes)
    strides, holes, gaps = (op.attr(name) or ones for name in attributes)
    padding = op.attr("padding").array().reshape(-1, 2).tolist() if op.attr("padding") else [(0, 0)] * len(sizes)
    lows, highs = ([0] * lead + [int(pair[side]) for pair in padding] for side in range(2))
    x = _padded(x, fill, lows, highs, [*[1] * lead, *holes])
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    windows = sliding_window_view(x, spans, range(lead, x.ndim))
    return windows[(*(slice(None, None, step) for step in (*[1] * lead, *strides, *gaps)), ...)]


_POOLING = "window_strides", "base_dilations", "window_dilations"


@meaning("reduce_window")
def reduce_window(op, x, init):
    if not op.result.type.size:
        return np.zeros(op.result.shape, x.dtype)
    windows = _windows(x, init, op, op.attr("window_dimensions"), _POOLING)
    return _folded(op, [windows], [init], range(x.ndim, 2 * x.ndim))


@meaning("select_and_scatter")
def select_and_scatter(op, x, source, init):
    result = np.full(x.size, init)
    if x.size and source.size:
        places = _windows(np.arange(x.size).reshape(x.shape), -1, op, op.attr("window_dimensions"), _POOLING)
        best, *others = places.reshape(source.size, -1).T
        for other in others:
            (stays,) = on_elements(op.regions[0], x.ravel()[best], x.ravel()[other])
            best = np.where((other < 0) | (stays & (best >= 0)), best, other)
        assert op.regions[1].ops[0].name == "stablehlo.add"
        np.add.at(result, best[best >= 0], source.ravel()[best >= 0])
    return result.reshape(x.shape)


@meaning("dot_general")
def dot(op, x, y):
    numbers, dtype = op.attr("dot_dimension_numbers"), DTYPES[op.result.dtype]
    x, y = (t.astype(np.float32) if t.dtype == np.float16 else _native(t) for t in (x, y))
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for kind in ("batching", "contracting"):
        for i, j in zip(numbers.ints(f"lhs_{kind}_dimensions"), numbers.ints(f"rhs_{kind}_dimensions"), strict=True):
            right[j] = i
    result = [*numbers.ints("lhs_batching_dimensions"), *sorted({*left} ^ {*right})]
    return np.asarray(np.einsum(x, left, y, right, result)).astype(dtype)


@meaning("convolution")
def convolution(op, x, kernel):
    if not (x.size and kernel.size and op.result.type.size):
        return np.zeros(op.result.shape, x.dtype)
    orders = [(first, second, *spatial) for first, second, spatial in dimension_numbers_of(op)]
    x, kernel = x.transpose(orders[0]), kernel.transpose(orders[1])  # batch, features; outputs, inputs
    kernel = np.flip(kernel, [2 + d for d, flipped in enumerate(op.attr("window_reversal") or ()) if flipped is True])
    windows = _windows(x, 0, op, kernel.shape[2:], ("window_strides", "lhs_dilation", "rhs_dilation"), lead=2)
    by_batch, by_feature = op.attr("batch_group_count"), op.attr("feature_group_count")
    groups = np.split(windows, by_batch, 0) if by_batch > 1 else np.split(windows, by_feature, 1)
    places, taps = list(range(3, x.ndim + 1)), list(range(x.ndim + 1, 2 * x.ndim - 1))
    parts = [  # BLAS, and so `tensordot`, may take a NaN times zero for zero.
        np.einsum(group, [0, 1, *places, *taps], filters, [2, 1, *taps], [0, *places, 2])
        for group, filters in zip(groups, np.split(kernel, len(groups)), strict=True)
    ]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).transpose(np.argsort(orders[2]))


@meaning("sort")
def sort(op, *arrays):
    """Each element goes behind as many as are less. Ties keep their order only if the sort is stable."""
    dim = op.attr("dimension", -1)
    rows = [np.moveaxis(x, dim, -1) for x in arrays]
    pairs = [side for x in rows for side in np.broadcast_arrays(x[..., :, None], x[..., None, :])]
    (less,) = on_elements(op.regions[0], *pairs)
    earlier = np.tri(less.shape[-1], k=-1, dtype=bool)
    earlier = earlier.T if op.attr("is_stable") else earlier
    order = np.argsort((less | (earlier & ~less.swapaxes(-1, -2))).sum(-2), -1)
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, dim) for x in rows]


@meaning("chlo.top_k")
def top_k(op, x):
    keys = _total_order(x) if is_float(op.operands[0].dtype) else _native(x)
    order = np.argsort(~keys, -1, kind="stable")[..., : op.results[0].shape[-1]]
    return [np.take_along_axis(x, order, -1), order.astype(np.int32)]


@meaning("fft")
def fft(op, x):
    lengths = op.attr("fft_length")
    transform = getattr(np.fft, op.attr("fft_type").split()[-1].rstrip(">").lower() + "n")
    return transform(x, lengths, range(-len(lengths), 0)).astype(DTYPES[op.result.dtype])


@meaning("rng_bit_generator")
def random_bits(op, state):
    """The stream is the back end's own. Any that follows from the state will do."""
    rng, result = np.random.default_rng(state.tolist()), op.results[1]
    return [state + 1, rng.integers(0, 1 << bits(result.dtype), result.shape, DTYPES[result.dtype])]


@meaning("sw.barrier", "sw.copy")
def unchanged(op, *operands):
    return list(operands)
