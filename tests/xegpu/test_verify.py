"""Each rule has an op that keeps it, and a change that breaks it."""

import random
import re
import subprocess

import pytest

import shardwright as sw
from tests.support.kernels import expand_shorthand, load_verified
from tests.support.mlir import MLIR_OPT, needs_mlir_opt, opt

MAP = "#xegpu.sg_map<wi_layout = [1, 16], wi_data = [1, 1]>"
CHUNKS = "D<16x4, S<chunk_size = 4>>"
MATRIX = "!xegpu.mem_desc<16x16xf32, #xegpu.mem_layout<block = [1, 16]>>"


def module(op):
    """An operand is written `%{its type}`, and TYPES lists them all."""
    types = re.findall(r"%\{(.*?)\}", op)
    numbers = iter(range(len(types)))
    text = re.sub(r"%\{.*?\}", lambda _: f"%{next(numbers)}", op).replace("TYPES", ", ".join(types))
    args = ", ".join(f"%{i}: {type}" for i, type in enumerate(types))
    return expand_shorthand(f"func.func @f({args}) {{\nxegpu.{text}\nreturn\n}}")


def layout(fields, shape="32x32"):
    return f"prefetch_nd %{{D<{shape}, L<{fields}>>}} : TYPES"


CREATE = "create_nd_tdesc %{M<32x32>}[0, 0] : TYPES -> D<8x16>"
POINTER = "create_nd_tdesc %{ui64}[0, 0], shape : [8, 16], strides : [16, 1] : TYPES -> D<8x16>"
LOAD = "load_nd %{D<8x16>} : TYPES -> V<8x16>"
PACKED = "load_nd %{D<16x16xf16, B<array_length = 2>>} <{packed}> : TYPES -> V<2x8x16x2xf16>"
TURNED = "load_nd %{D<16x8>} <{transpose = array<i64: 1, 0>}> : TYPES -> V<8x16>"
STORE = "store_nd %{V<8x16>}, %{D<8x16>}[0, 0] <{l1_hint = #xegpu.cache_hint<write_back>}> : TYPES"
SCATTERED = f"create_tdesc %{{M<64>}}, %{{V<16xindex>}} : TYPES -> {CHUNKS}"
GATHER = f"load %{{{CHUNKS}}}, %{{V<16xi1>}} : TYPES -> V<16x4>"
DIRECT = "load %{ui64}[%{V<16xindex>}], %{V<16xi1>} <{chunk_size = 4}> : TYPES -> V<16x4>"
DPAS = "dpas %{V<8x16xf16>}, %{V<16x16xf16>}, %{V<8x16>} : TYPES -> V<8x16>"
LANE_DPAS = "dpas %{V<8xf16>}, %{V<16xf16>} : TYPES -> V<8>"
CONVERT = (
    "convert_layout %{V<32x32>} <{input_layout = L<sg_layout = [2, 2]>, target_layout = L<sg_layout = [4, 1]>}> : TYPES"
)
LANES = "L<lane_layout = [1, 16], lane_data = [1, 1]>"
BLOCK_IO = f"load_matrix %{{{MATRIX}}}[0, 0] <{{subgroup_block_io, layout = {LANES}}}> : TYPES -> V<8x16>"
ATOMIC = "atomic_rmw addf %{D<16, S<>>}, %{V<16xi1>}, %{V<16>} : TYPES -> V<16>"
OLD_GATHER = GATHER.replace(" : TYPES -> V<16x4>", " <{transpose}> : TYPES -> V<4x16>")
RULES = [
    (CREATE, "M<32x32>", "M<32x32, 3>", "source is in slm memory"),
    (CREATE, "M<32x32>", "M<32x32xf16>", "source holds f16"),
    (CREATE, "[0, 0]", "[0]", r"have ranks \[1, 2\]"),
    (CREATE, "D<8x16>", "D<2x8x16>", "more than its source's 2"),
    (CREATE, "D<8x16>", "D<8x16, S<>>", "makes a block descriptor"),
    (CREATE, "D<8x16>", "D<8x16, B<memory_space = slm>>", "slm must have one dimension"),
    (POINTER, ", shape : [8, 16], strides : [16, 1]", "", "no shape or strides"),
    (POINTER, "ui64", "f32", "must be a memref or a pointer"),
    (
        LOAD,
        "V<8x16>",
        "V<16x8>",
        r"expected a vector of shape \[8, 16\], but found \[16, 8\]. That is the descriptor's",
    ),
    (LOAD, "V<8x16>", "V<8x16xf16>", "vector holds f16"),
    (LOAD, "D<8x16>", "D<8x16, S<>>", "needs a block descriptor"),
    (LOAD, "8x16", "2x8x16", "one or two dimensions"),
    (LOAD.replace("V<8x16>", "V<8>"), "V<8>", "V<7>", "7 does not divide"),
    (LOAD.replace("V<8x16>", "V<8>"), "D<8x16>", "D<8x16, L<lane_layout = [1, 16]>>", "without a layout"),
    (LOAD, " :", " <{l2_hint = #xegpu.cache_hint<write_through>}> :", "l2_hint is write_through"),
    (PACKED, "2x8x16x2", "8x16x2", r"\[2, 8, 16, 2\].*packed by 2, behind array_length 2"),
    (TURNED, "V<8x16>", "V<16x8>", r"transposed to \[8, 16\]"),
    (TURNED, "1, 0", "0, 0", "each of 0 to 1 once"),
    (STORE, "write_back", "streaming", "l1_hint is streaming"),
    (STORE, "[0, 0]", "[0]", "1 offsets"),
    (STORE, "D<8x16>", "D<8x16, B<array_length = 2>>", "stores one block"),
    (STORE, "V<8x16>", "V<4x16>", r"shape \[8, 16\]"),
    ("update_nd_offset %{D<8x16>}, [0, 1] : TYPES", "[0, 1]", "[1]", "1 offsets"),
    (SCATTERED, "M<64>", "M<8x8>", "one-dimensional memref"),
    (SCATTERED, "M<64>", "M<64, 3>", "source is in slm"),
    (SCATTERED, "V<16xindex>", "V<8xindex>", r"offsets of shape \[16\]"),
    (SCATTERED, CHUNKS, "D<16>", "needs a scattered descriptor"),
    (SCATTERED, "= 4", "= 2", "ends in chunk_size"),
    (SCATTERED, "= 4", "= 0", "must be positive"),
    (SCATTERED, "D<16x4,", "D<16,", "needs a second dimension"),
    (GATHER, "16x4, S<chunk_size = 4", "16x3xf16, S<chunk_size = 3", "do not fill 32-bit words"),
    (GATHER, "V<16xi1>", "V<4xi1>", r"a mask of shape \[16\]"),
    (GATHER.replace("V<16x4>", "V<4>"), "V<4>", "V<4x16>", r"a lane's would be \[4\]"),
    (GATHER, "V<16x4>", "V<16x4xi32>", "vector holds i32"),
    (DIRECT, "= 4", "= 2", "with chunks of 2"),
    (DIRECT, "[%{V<16xindex>}]", "", "or else a buffer and offsets"),
    ("prefetch %{ui64}[%{V<16xindex>}] <{offset_align_byte = 4}> : TYPES", "ui64", "M<64>", "offset_align_byte"),
    (ATOMIC, "%{V<16>}", "%{V<8>}", r"shape \[16\]"),
    (ATOMIC, "addf", "addi", "not one for f32"),
    (DPAS, "V<16x16xf16>", "V<8x16xf16>", r"an A of shape \[8, 8\]"),
    (DPAS, "V<8x16>", "V<3x5>", r"a result of shape \[8, 16\]"),
    (DPAS, "%{V<8x16>}", "%{V<8x16xf16>}", "accumulator must have"),
    (DPAS, "V<8x16xf16>", "V<1x8x16xf16>", "two dimensions"),
    (LANE_DPAS, "V<16xf16>", "V<15xf16>", "does not fill 32-bit words"),
    (layout("sg_layout = [2, 2], order = [0, 1]"), "sg_layout", "sg_data", "needs sg_layout, inst_data or lane_layout"),
    (layout("inst_data = [8, 16]"), "inst_data", "lane_data = [1, 1], inst_data", "lane_data without lane_layout"),
    (layout("inst_data = [8, 16]"), "16]", "16], order = [1, 0]", "an order without"),
    (layout("sg_layout = [2, 2], order = [0, 1]"), "[0, 1]", "[0, 0]", "order is"),
    (layout("sg_layout = [2, 2], sg_data = [8, 8]"), "[8, 8]", "[8]", "sg_data has 1"),
    (layout("sg_layout = [2, 2]"), "32x32", "32", "layout has rank 2"),
    (layout("sg_layout = [4, 4], sg_data = [16, 32]"), "[16, 32]", "[4, 32]", "share it in every dimension"),
    (layout("sg_layout = [2, 2], inst_data = [8, 16]"), "16]", "32]", r"must divide sg_data, \[16, 16\]"),
    (layout("inst_data = [8, 16], lane_layout = [1, 16]"), "[8, 16]", "[8, 8]", "must divide inst_data"),
    (
        CONVERT.replace("L<sg_layout = [4, 1]>", "#xegpu.slice<L<sg_layout = [4, 1, 1]>, dims = [2]>"),
        "[2]",
        "[3]",
        "a slice has dims",
    ),
    (CONVERT, "sg_layout = [4, 1]", "lane_layout = [1, 16]", "one level"),
    (CONVERT, "[4, 1]", "[3, 1]", "must divide the tile"),
    (f"create_mem_desc %{{M<1024xi8, 3>}} : TYPES -> {MATRIX}", "1024", "512", "4096 bits"),
    (f"create_mem_desc %{{M<1024xi8, 3>}} : TYPES -> {MATRIX}", ", 3", "", "shared memory"),
    (BLOCK_IO, "V<8x16>", "V<32x16>", r"at most the matrix's \[16, 16\]"),
    (BLOCK_IO, "16x16xf32", "256xf32", "two dimensions"),
    (BLOCK_IO, "block = [1, 16]", "block = [1, 16], stride = [1, 16]", "row-major"),
    (BLOCK_IO, "block = [1, 16]", "stride = [16, 1]", "with blocks"),
    (BLOCK_IO, "block = [1, 16]", "block = [1, 8]", "that of the matrix's blocks"),
    (BLOCK_IO, "[1, 16]", "[2, 8]", "lanes along a row"),
    (BLOCK_IO, "lane_data = [1, 1]", "lane_data = [2, 1]", "lane_data of 1"),
    ("init_nbarrier %{i8}, %{i8} : TYPES -> !xegpu.nbarrier", "{i8},", "{i32},", "its types must be"),
]
OLDER_RULES = [
    (POINTER.replace("shape : ", "").replace("strides : ", ""), "[0, 0]", "", "needs offsets"),
    ("prefetch_nd %{D<8x16>} : TYPES", "8x16", "2x8x16", "rank 1 or 2"),
    (f"load_nd %{{D<8x32, {MAP}>}} : TYPES -> V<8x2>", "V<8x2>", "V<8x32>", r"\[8, 2\].*over wi_layout \[1, 16\]"),
    (f"load_nd %{{D<16x16xf16, {MAP}>}} <{{packed}}> : TYPES -> V<8x1x2xf16>", "8x1x2", "8x16x2", r"\[8, 1, 2\]"),
    (f"store_nd %{{V<2>}}, %{{D<32, {MAP}>}} : TYPES", "[1, 16]", "[2, 8]", "layout has rank 2"),
    (f"prefetch_nd %{{D<8x16, {MAP}>}} : TYPES", "[1, 1]", "[3, 5]", "must divide the tile"),
    (f"prefetch_nd %{{D<8x16, {MAP}>}} : TYPES", "[1, 16], wi_data = [1, 1]", "[16], wi_data = [1]", "2 entries each"),
    (LOAD, "V<8x16>", "V<8>", r"shape \[8, 16\]"),
    (SCATTERED, "x4, S<chunk_size = 4", "x16, S<chunk_size = 16", "at most 512 bytes"),
    (SCATTERED, "x4, S<chunk_size = 4", "x5, S<chunk_size = 5", "chunk_size is one of"),
    (OLD_GATHER, " <{transpose}>", "", "must be transposed"),
    (OLD_GATHER, "V<4x16>", "V<16x4>", r"shape \[4, 16\]"),
    (OLD_GATHER, "V<16xi1>", "V<8xi1>", r"a mask of shape \[16\]"),
    (
        OLD_GATHER.replace("4>>", "4>, #xegpu.sg_map<wi_layout = [16, 1], wi_data = [1, 4]>>").replace("4x16", "4x1"),
        "[1, 4]",
        "[1, 2]",
        "wi_data must hold a chunk",
    ),
]
CHIP_RULES = [
    (layout("lane_layout = [1, 16]"), "16]", "4]", "has 4 lanes"),
    (LOAD.replace("V<8x16>", "V<8>"), "V<8>", "V<2>", "one of 64 lanes"),
    (PACKED, "8x16x2", "4x16x4", "packs smaller elements into 32 bits"),
    (PACKED, "packed", "packed, transpose = array<i64: 1, 0>", "both pack and transpose"),
    (TURNED.replace("x8>", "x8xf32>").replace("x16>", "x16xf32>"), "f32", "f16", "transposes only"),
    (DPAS.replace("x16xf16>}, %{V<16x", "x32xf16>}, %{V<32x"), "32", "7", "cannot be made of such steps"),
    (LANE_DPAS, "V<16xf16>", "V<8xf16>", "are no part of that"),
]
ALL = [
    (*rule, how)
    for rules, how in ((RULES, {}), (OLDER_RULES, {"older": True}), (CHIP_RULES, {"chip": "pvc"}))
    for rule in rules
]


@pytest.mark.parametrize("op, old, new, message, how", ALL, ids=[rule[3][:40] for rule in ALL])
def test_a_rule(op, old, new, message, how):
    text = module(op)
    load_verified(text, **how)
    custom = opt(text)
    assert opt(custom) == custom
    assert opt(custom, generic=True) == opt(opt(text, generic=True), generic=True)
    with pytest.raises(sw.ShardingError, match=rf"^in.mlir:[12]:\d+: .*{message}"):
        load_verified(module(op.replace(old, new)), **how)
    if "chip" in how:
        load_verified(module(op.replace(old, new)))


def mutated(rng):
    op, old, new, _ = rng.choice(RULES)
    op = op.replace(old, new) if rng.random() < 0.15 else op
    for _ in range(rng.choice([0, 1, 1, 2])):
        found = rng.choice(list(re.finditer(r"(?<![a-w\d])\d+|(?<=[x{])[fi]\d+", op)))
        other = rng.choice(["f16", "f32", "i32"] if found[0][0] in "fi" else ["1", "2", "4", "8", "16", "32"])
        everywhere = re.sub(rf"(?<![a-w\d]){found[0]}(?!\d)", other, op)
        op = rng.choice([op[: found.start()] + other + op[found.end() :], everywhere])
    return module(op)


# What we refuse on purpose, and mlir-opt 22 lets through. docs/xegpu.md gives the reasons.
STRICTER = [
    "order is",
    "transpose must have each",
    "or else share it in every dimension",
    "too many subgroups or lanes",
    "xegpu.load: expected (offsets|a vector) .* the mask",
    "atomic_rmw: (expected a mask|its kind)",
]


@needs_mlir_opt
@pytest.mark.parametrize("draws", [600, pytest.param(3000, marks=pytest.mark.sweep)])
def test_verdicts_beside_mlir_opts(draws):
    rng = random.Random(0)
    differences = []
    texts = list(dict.fromkeys(mutated(rng) for _ in range(draws)))
    texts = [text for text in texts if "create_mem_desc" not in text or ", 3>" in text]  # The others crash it.
    done = subprocess.run(
        [MLIR_OPT, "--split-input-file"], input="\n// -----\n".join(texts), capture_output=True, text=True
    )
    theirs = ["func.func" in chunk for chunk in done.stdout.split("// -----")]
    assert len(texts) == len(theirs) > draws // 3
    assert draws // 10 < sum(theirs) < len(texts) - draws // 10
    for text, accepted in zip(texts, theirs, strict=True):
        try:
            load_verified(text)
        except sw.ShardingError as error:
            if accepted and not any(re.search(pattern, str(error)) for pattern in STRICTER):
                differences.append(str(error))
        else:
            differences += [] if accepted else [text]
    assert not differences, "\n".join(differences)
