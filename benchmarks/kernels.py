"""A GEMM that is generated from XeGPU, beside hand-written OpenCL and NumPy."""

import time
from functools import partial

import numpy as np

from shardwright import ShardingError
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import load
from shardwright.report.tables import table
from shardwright.xegpu.kernel import Launch
from shardwright.xegpu.launch import kernels
from shardwright.xegpu.opencl.runtime import CompiledKernel, build, open_device
from shardwright.xegpu.passes import to_lanes

N = 512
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


def source(rows, columns):
    """A workgroup of 8 subgroups, one below the other, each with a block of `rows` x `columns`."""
    shapes = {"a": f"{8 * rows}x8", "b": f"8x{columns}", "c": f"{8 * rows}x{columns}"}
    (a, b, c), matrix = (f"vector<{shape}xf32>" for shape in shapes.values()), f"memref<{N}x{N}xf32>"
    window = {name: f"!xegpu.tensor_desc<{shape}xf32>" for name, shape in shapes.items()}
    numbers = {"zero": 0, "step": 8, "end": N, "rows": 8 * rows, "columns": columns}
    lines = [f"%{name} = arith.constant {number} : index" for name, number in numbers.items()]
    lines += [f"%{name} = xegpu.create_nd_tdesc %{name.upper()} : {matrix} -> {type}" for name, type in window.items()]
    return f"""gpu.module @m [#xevm.target<chip = "pvc">] {{
    gpu.func @gemm(%A: {matrix}, %B: {matrix}, %C: {matrix}) kernel {{
      {chr(10).join(lines)}
      %x = gpu.block_id x
      %y = gpu.block_id y
      %i = arith.muli %x, %rows : index
      %j = arith.muli %y, %columns : index
      %nothing = arith.constant dense<0.0> : {c}
      %sum = scf.for %k = %zero to %end step %step iter_args(%acc = %nothing) -> {c} {{
        %left = xegpu.load_nd %a[%i, %k] : {window["a"]} -> {a}
        %right = xegpu.load_nd %b[%k, %j] : {window["b"]} -> {b}
        %next = xegpu.dpas %left, %right, %acc {{
          layout_a = #xegpu.layout<sg_layout = [8, 1], sg_data = [{rows}, 8]>,
          layout_cd = #xegpu.layout<sg_layout = [8, 1]>}} : {a}, {b}, {c} -> {c}
        scf.yield %next : {c}
      }}
      xegpu.store_nd %sum, %c[%i, %j] : {c}, {window["c"]}
      gpu.return
    }} }}"""


def gemm():
    """A 512x512x512 GEMM in f32 on an OpenCL device: the best of 100 runs, taking turns."""
    try:
        context, queue = open_device()
    except ShardingError as error:
        return print(error)
    import pyopencl as cl

    a, b = np.random.default_rng(0).standard_normal((2, N, N), "f4")
    want, runs = a @ b, {("NumPy", ""): partial(np.matmul, a, b, np.empty_like(a))}
    for rows, columns in BLOCKS:
        kernel = to_lanes(kernels(load(Document("gemm", source(rows, 16 * columns))).module)["gemm"], 16)
        compiled = CompiledKernel(kernel, Launch.of(kernel, (N // 8 // rows, N // 16 // columns)), [a, b, 0 * a])
        compiled.run()
        np.testing.assert_allclose(compiled.results()[2], want, atol=1e-3)
        runs["generated", f"{rows}x{16 * columns}"] = compiled.run
        for (name, text), lanes in zip(BY_HAND.items(), (16, 1), strict=True):
            macros = {"N": N, "ROWS": rows, "COLUMNS": columns, "EACH": EACH}
            own = build("".join(f"#define {key} {value}\n" for key, value in macros.items()) + text)
            buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for x in (a, b, 0 * a)]
            call = partial(own, queue, (lanes, N // rows, N // 16 // columns), (lanes, 8, 1), *buffers)
            runs["by hand", f"{rows}x{16 * columns}, {name}"] = lambda call=call: call().wait()
            call().wait()
            cl.enqueue_copy(queue, got := np.empty_like(a), buffers[2])
            np.testing.assert_allclose(got, want, atol=1e-3)
    rates = dict.fromkeys(runs, 0.0)
    for _ in range(10):
        for key, run in runs.items():
            time.sleep(0.05)  # Each library's threads spin for a while when their work is done.
            for _ in range(10):
                start = time.perf_counter()
                run()
                rates[key] = max(rates[key], 2e-9 * N**3 / (time.perf_counter() - start))
    print(table(["kernel", "a subgroup's block", "GFLOP/s>"], [(*key, f"{rates[key]:.0f}") for key in sorted(rates)]))
    best = {kind: max(rate for (own, _), rate in rates.items() if own == kind) for kind, _ in rates}
    return print(
        *(f"generated / {kind}: {best['generated'] / best[kind]:.2f}" for kind in ("by hand", "NumPy")), sep="\n"
    )
