"""A GEMM that is generated from XeGPU, beside hand-written OpenCL and NumPy."""

import time
from functools import partial

import numpy as np

from shardwright import ShardingError
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import load
from shardwright.report.tables import table
from shardwright.xegpu.kernel import Launch
from shardwright.xegpu.launch import find_kernels
from shardwright.xegpu.opencl.runtime import CompiledKernel, build, open_device
from shardwright.xegpu.passes import to_lanes

N = 512
LANES = 16
# A work-item holds ROWS x COLUMNS vectors of the result: one lane of each, or all 16.
BY_HAND = {
    "sub-groups": """
__attribute__((intel_reqd_sub_group_size(16)))
__kernel void run(__global const float *restrict a, __global const float *restrict b, __global float *restrict c) {
  const long row = get_global_id(1) * ROWS, column = get_group_id(2) * 16 * COLUMNS + get_sub_group_local_id();
  float sum[ROWS][COLUMNS] = {0};
  for (long k = 0; k < N; k++)
    EACH sum[i][j] = fma(a[(row + i) * N + k], b[k * N + column + 16 * j], sum[i][j]);
  EACH c[(row + i) * N + column + 16 * j] = sum[i][j];
}""",
    "float16": """
__attribute__((vec_type_hint(float16)))
__kernel void run(__global const float *restrict a, __global const float16 *restrict b, __global float16 *restrict c) {
  const long row = get_global_id(1) * ROWS, column = get_group_id(2) * COLUMNS;
  float16 sum[ROWS][COLUMNS] = {0};
  for (long k = 0; k < N; k++)
    EACH sum[i][j] = fma((float16)a[(row + i) * N + k], b[k * N / 16 + column + j], sum[i][j]);
  EACH c[(row + i) * N / 16 + column + j] = sum[i][j];
}""",
}
EACH = '_Pragma("unroll") for (int i = 0; i < ROWS; i++) _Pragma("unroll") for (int j = 0; j < COLUMNS; j++)'
BLOCKS = ((4, 4), (8, 2), (16, 1))


def xegpu_source(rows, columns):
    """A workgroup of 8 subgroups, one below the other, each with a block of `rows` x `columns`."""
    shapes = {"a": f"{8 * rows}x8", "b": f"8x{columns}", "c": f"{8 * rows}x{columns}"}
    a, b, c = [f"vector<{shape}xf32>" for shape in shapes.values()]
    matrix = f"memref<{N}x{N}xf32>"
    descriptors = {name: f"!xegpu.tensor_desc<{shape}xf32>" for name, shape in shapes.items()}
    numbers = {"zero": 0, "step": 8, "end": N, "rows": 8 * rows, "columns": columns}
    lines = [f"%{name} = arith.constant {number} : index" for name, number in numbers.items()]
    for name, type in descriptors.items():
        lines.append(f"%{name} = xegpu.create_nd_tdesc %{name.upper()} : {matrix} -> {type}")
    preamble = "\n".join(lines)
    return f"""gpu.module @m [#xevm.target<chip = "pvc">] {{
    gpu.func @gemm(%A: {matrix}, %B: {matrix}, %C: {matrix}) kernel {{
      {preamble}
      %x = gpu.block_id x
      %y = gpu.block_id y
      %i = arith.muli %x, %rows : index
      %j = arith.muli %y, %columns : index
      %nothing = arith.constant dense<0.0> : {c}
      %sum = scf.for %k = %zero to %end step %step iter_args(%acc = %nothing) -> {c} {{
        %left = xegpu.load_nd %a[%i, %k] : {descriptors["a"]} -> {a}
        %right = xegpu.load_nd %b[%k, %j] : {descriptors["b"]} -> {b}
        %next = xegpu.dpas %left, %right, %acc {{
          layout_a = #xegpu.layout<sg_layout = [8, 1], sg_data = [{rows}, 8]>,
          layout_cd = #xegpu.layout<sg_layout = [8, 1]>}} : {a}, {b}, {c} -> {c}
        scf.yield %next : {c}
      }}
      xegpu.store_nd %sum, %c[%i, %j] : {c}, {descriptors["c"]}
      gpu.return
    }} }}"""


def prepare_generated(a, b, rows, columns):
    """Build the XeGPU kernel and check it. Returns a function that runs it."""
    module = load(Document("gemm", xegpu_source(rows, LANES * columns))).module
    kernel = to_lanes(find_kernels(module)["gemm"], LANES)
    launch = Launch.of(kernel, (N // 8 // rows, N // LANES // columns))
    compiled = CompiledKernel(kernel, launch, [a, b, np.zeros_like(a)])
    compiled.run()
    np.testing.assert_allclose(compiled.results()[-1], a @ b, atol=1e-3)
    return compiled.run


def prepare_by_hand(a, b, rows, columns, style):
    """The same for a hand-written kernel."""
    import pyopencl as cl

    context, queue = open_device()
    macros = {"N": N, "ROWS": rows, "COLUMNS": columns, "EACH": EACH}
    kernel = build("".join(f"#define {key} {value}\n" for key, value in macros.items()) + BY_HAND[style])
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (a, b, np.zeros_like(a))]
    lanes = LANES if style == "sub-groups" else 1
    global_size = (lanes, N // rows, N // LANES // columns)

    def run():
        kernel(queue, global_size, (lanes, 8, 1), *buffers).wait()

    run()
    product = np.empty_like(a)
    cl.enqueue_copy(queue, product, buffers[-1])
    np.testing.assert_allclose(product, a @ b, atol=1e-3)
    return run


def best_rates(runs):
    """The GFLOP/s of each run's best of 100. They take turns, so that all see the same machine."""
    rates = dict.fromkeys(runs, 0.0)
    for _ in range(10):
        for key, run in runs.items():
            time.sleep(0.05)  # Each library's threads spin for a while when their work is done.
            for _ in range(10):
                start = time.perf_counter()
                run()
                rates[key] = max(rates[key], 2e-9 * N**3 / (time.perf_counter() - start))
    return rates


def gemm():
    """A 512x512x512 GEMM in f32 on an OpenCL device: the best of 100 runs, taking turns."""
    try:
        open_device()
    except ShardingError as error:
        print(error)
        return
    a, b = np.random.default_rng(0).standard_normal((2, N, N), "f4")
    runs = {("NumPy", ""): partial(np.matmul, a, b, np.empty_like(a))}
    for rows, columns in BLOCKS:
        block = f"{rows}x{LANES * columns}"
        runs["generated", block] = prepare_generated(a, b, rows, columns)
        for style in BY_HAND:
            runs["by hand", f"{block}, {style}"] = prepare_by_hand(a, b, rows, columns, style)
    rates = best_rates(runs)
    print(table(["kernel", "a subgroup's block", "GFLOP/s>"], [(*key, f"{rates[key]:.0f}") for key in sorted(rates)]))

    best = {}
    for (kind, _), rate in rates.items():
        best[kind] = max(best.get(kind, 0.0), rate)
    for kind in ("by hand", "NumPy"):
        print(f"generated / {kind}: {best['generated'] / best[kind]:.2f}")
