"""TOSA's convolutions and pools: what they compute, beside loops in NumPy, and what splitting them sends."""

from itertools import product

import jax
import numpy as np
import pytest

import shardwright as sw
from shardwright.mlir.dialects.tosa_windows import Sliding, Spreading
from tests.support import numbers
from tests.support.mlir import BOTH, collectives, function, mlir_opt, needs_mlir_opt, opt, parsed, run


@pytest.fixture(autouse=True)
def one_home(monkeypatch):
    """JAX would compile each op again for each device."""
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])


def reads(window, output, inputs):
    """The pairs of a tap and a real input that make one output."""
    if isinstance(window, Sliding):
        pairs = [(tap, output * window.stride + tap * window.dilation - window.low) for tap in range(window.taps)]
        return [(tap, i) for tap, i in pairs if 0 <= i < inputs]
    pairs = product(range(window.taps), range(inputs))
    return [(tap, i) for tap, i in pairs if i * window.stride + tap + window.low == output]


def small_windows():
    for taps, stride, low, high in product(range(1, 4), range(1, 4), range(-2, 5), range(-2, 5)):
        if min(low, high) > -taps:
            yield Spreading(taps, stride, low, high)
        if min(low, high) >= 0:
            yield from (Sliding(taps, stride, dilation, low, high) for dilation in (1, 2))


def test_a_stretch_of_the_input_gives_the_outputs_that_the_whole_does():
    for window, inputs in product(small_windows(), (1, 4, 7)):
        outputs = window.outputs(inputs)
        for start, length in product(range(outputs), (1, 3)):
            wanted = range(start, min(start + length, outputs))
            span = window.inputs_for(wanted, inputs)
            first = window.first_output(span.start)
            assert first <= wanted.start and wanted.stop <= first + window.outputs(len(span))
            for output in wanted:
                own = [(tap, span.start + i) for tap, i in reads(window, output - first, len(span))]
                assert own == reads(window, output, inputs)


def dims(shape):
    return "x".join(map(str, shape))


class Windowed:
    """One op on 2 x space x 5 elements. Integers have the zero points 3 and -2."""

    def __init__(self, name, space, windows, dtype="f32"):
        self.name = name
        self.windows = windows
        self.is_float = dtype == "f32"
        self.x = numbers(2, *space, 5, dtype="f4" if self.is_float else "i1")
        taps = [window.taps for window in windows]
        wide = "f32" if self.is_float else "i32"
        attributes = {
            "stride": [window.stride for window in windows],
            "out_pad" if "transpose" in name else "pad": [edge for window in windows for edge in window[-2:]],
        }
        self.args = [self.x]
        self.types = [f"<{dims(self.x.shape)}x{dtype}>"]
        channels = 5
        if "pool" in name:
            attributes["kernel"] = taps
        else:
            weights = (*taps, 5, 2) if "depthwise" in name else (7, *taps, 5)
            channels = 10 if "depthwise" in name else 7
            self.args.append(numbers(*weights, dtype=self.x.dtype, seed=1))
            self.args.append(numbers(channels, dtype="f4" if self.is_float else "i4", seed=2))
            self.types += [f"<{dims(weights)}x{dtype}>", f"<{channels}x{wide}>"]
            if "transpose" not in name:
                attributes["dilation"] = [window.dilation for window in windows]
        self.shape = (2, *[window.outputs(size) for window, size in zip(windows, space, strict=True)], channels)
        self.result = f"<{dims(self.shape)}x{dtype if 'pool' in name else wide}>"
        listed = [f"{key} = array<i64: {str(entries)[1:-1]}>" for key, entries in attributes.items()]
        operands = ["%a", "%b", "%c"][: len(self.args)]
        types = list(self.types)
        if "max" not in name:
            listed.append(f"acc_type = {wide}")
            operands += ["%y", "%z"]
            types += [f"<1x{dtype}>"] * 2
        y, z = ("0.0", "0.0") if self.is_float else (3, -2)
        self.body = f"""%y = "tosa.const"() <{{values = dense<{y}> : <1x{dtype}>}}> : () -> <1x{dtype}>
        %z = "tosa.const"() <{{values = dense<{z}> : <1x{dtype}>}}> : () -> <1x{dtype}>
        %r0 = tosa.{name} {", ".join(operands)} {{{", ".join(listed)}}} : ({", ".join(types)}) -> {self.result}"""

    def text(self, takes, gives, grid="2x3"):
        return function(grid, self.types, self.body, [self.result], [takes], [gives])

    def reference(self):
        y, z = (0, 0) if self.is_float else (3, -2)
        result = np.zeros(self.shape)
        for place in np.ndindex(self.shape[1:-1]):
            pairs = [zip(*each, strict=True) for each in product(*map(reads, self.windows, place, self.x.shape[1:-1]))]
            seen = [(taps, self.x[:, *inputs].astype(float)) for taps, inputs in pairs]
            if "max" in self.name:
                own = np.max([x for _, x in seen], 0)
            elif "avg" in self.name:
                own = np.mean([x - y for _, x in seen], 0)
                own = own if self.is_float else np.trunc(own + np.copysign(0.5, own)) + z
            elif "depthwise" in self.name:
                terms = [((x - y)[..., None] * (self.args[1][taps] - z)).reshape(2, -1) for taps, x in seen]
                own = sum(terms) + self.args[2]
            else:
                own = sum((x - y) @ (self.args[1][:, *taps] - z).T for taps, x in seen) + self.args[2]
            result[:, *place] = own
        return result


SAME = Sliding(3, 1, 1, 1, 1)
HALVING = Sliding(3, 2, 1, 1, 1)
OPS = {
    "conv2d": Windowed("conv2d", (13, 11), [SAME, Sliding(2, 2, 2, 0, 2)]),
    "conv2d of i8": Windowed("conv2d", (13, 4), [HALVING, SAME], "i8"),
    "conv3d": Windowed("conv3d", (11, 3, 2), [HALVING, Sliding(2, 1, 1, 0, 0), Sliding(1, 1, 1, 0, 0)]),
    "depthwise": Windowed("depthwise_conv2d", (13, 7), [SAME, HALVING]),
    "transposed": Windowed("transpose_conv2d", (11, 4), [Spreading(3, 2, -1, 0), Spreading(2, 3, 1, 2)]),
    "max pool": Windowed("max_pool2d", (13, 8), [HALVING, Sliding(2, 2, 1, 0, 0)]),
    "average pool": Windowed("avg_pool2d", (13, 7), [SAME, HALVING]),
    "average pool of i8": Windowed("avg_pool2d", (13, 7), [HALVING, SAME], "i8"),
}
ROWS = "[[], [1]]"
CHANNELS = "[[0], [], [], [1]]"
ANNOTATIONS = {
    "rows": (ROWS, ROWS),
    "two dimensions": ("[[], [0], [1]]", "[[], [0], [1]]"),
    "more devices than columns": ("[[], [], [1, 0]]", "[[], [], [1, 0]]"),
    "channels": (CHANNELS, CHANNELS),
    "a sum over channels": (CHANNELS, "[[0]]"),
}


@pytest.mark.parametrize("name", OPS)
def test_the_whole_op_gives_what_numpy_does(name):
    op = OPS[name]
    np.testing.assert_allclose(run(op.text(ROWS, ROWS), *op.args)[0], op.reference(), rtol=1e-6)


def pair(name, annotations):
    """Each op gets rows and one other pair, unless all are asked for."""
    is_quick = list(ANNOTATIONS).index(annotations) in (0, 1 + list(OPS).index(name) % 4)
    return pytest.param(name, annotations, marks=() if is_quick else pytest.mark.sweep)


@pytest.mark.parametrize(("name", "annotations"), [pair(*each) for each in product(OPS, ANNOTATIONS)])
def test_uneven_tiles_give_what_numpy_does(name, annotations):
    op = OPS[name]
    partitioned = opt(op.text(*ANNOTATIONS[annotations]), BOTH)
    np.testing.assert_allclose(run(partitioned, *op.args)[0], op.reference(), rtol=1e-6)
    if annotations == "rows":
        assert collectives(partitioned) == ["update_halo"]


def test_a_pool_whose_windows_lie_inside_the_tiles_sends_nothing():
    op = Windowed("max_pool2d", (12, 4), [Sliding(2, 2, 1, 0, 0)] * 2)
    partitioned = opt(op.text(ROWS, ROWS), BOTH)
    assert not collectives(partitioned) and "?" not in partitioned
    np.testing.assert_array_equal(run(partitioned, *op.args)[0], op.reference())


@needs_mlir_opt
def test_mlir_opt_accepts_what_is_written():
    texts = [opt(op.text(*each), BOTH) for op in OPS.values() for each in ANNOTATIONS.values()]
    assert mlir_opt("// -----\n".join(texts), "--split-input-file").count("func.func") == len(texts)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stride = array<i64: 1, 2>", "stride = array<i64: 0, 2>", "its stride needs 2 positive entries"),
        ("pad = array<i64: 1, 1, 0, 2>", "pad = array<i64: 1, 1>", "its pad needs 4 entries"),
        ("pad = array<i64: 1, 1, 0, 2>", "pad = array<i64: 1, 2, 0, 2>", "expected tensor<2x14x6x7xf32>"),
        ("7x3x2x5x", "7x3x2x4x", "from the input's channels"),
    ],
)
def test_an_op_whose_shapes_disagree_is_refused(old, new, message):
    with pytest.raises(sw.ShardingError, match=message):
        parsed(OPS["conv2d"].text(ROWS, ROWS).replace(old, new))
