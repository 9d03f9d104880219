"""`shardwright run`: run a module or a saved plan on the arrays of a file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import numpy as np
import typer

from shardwright.api.container import MAGIC
from shardwright.cli import arrays, planned
from shardwright.cli import options as flags
from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.ir import Op
from shardwright.core.ir.program import everything
from shardwright.core.system import files
from shardwright.jax_runtime.runner import DeviceProgram, Runner
from shardwright.mlir.asm.places import Document
from shardwright.mlir.dialects import load
from shardwright.mlir.dialects.control import symbols
from shardwright.mlir.interpret.whole import GridFunction
from shardwright.stablehlo.reader.parse import is_bytecode, parse
from shardwright.stablehlo.reader.partitioned import read_partitioned
from shardwright.xegpu.kernel import argument_types, lacks_subgroup_count
from shardwright.xegpu.launch import find_kernels, run_kernel
from shardwright.xegpu.verify import verify

_STABLEHLO = re.compile(rb'(?m)^(?:[^/\n]*?[\s"](?:stablehlo|chlo|sdy)\.\w|[^/\n]*?\bmhlo\.|\W*HloModule\b)')


def run(
    file: Annotated[str, typer.Argument(metavar="FILE", help="MLIR, StableHLO, HLO or a plan; - for standard input.")],
    inputs: Annotated[str | None, typer.Option(help="A .npz file with the whole arguments, in order.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A .npz file for the results. Without it they are printed.")
    ] = None,
    function: Annotated[
        str | None, typer.Option(help="Which function. By default main, or the first that none calls.")
    ] = None,
    extents: Annotated[
        list[int] | None, typer.Option("--extent", min=1, help="The size of a grid's dynamic axis. May be repeated.")
    ] = None,
    per_device: Annotated[bool, typer.Option("--per-device", help="Arrays are the devices' tiles, stacked.")] = False,
    backend: Annotated[Literal["numpy", "opencl"], typer.Option(help="What runs an XeGPU kernel.")] = "numpy",
    workgroups: Annotated[
        str | None, typer.Option(help="How many run a kernel, such as 4,2. By default its own.")
    ] = None,
    subgroups: Annotated[
        int | None, typer.Option(min=1, help="How many each has. By default the kernel's own.")
    ] = None,
    chip: flags.Chip = None,
    mesh: flags.MeshFlag = None,
    ins: flags.Ins = None,
    outs: flags.Outs = None,
) -> None:
    """Run a module, partitioned or not, on JAX's devices; or an XeGPU kernel, at any level."""
    name, content = flags.name_of(file), files.read(file)
    if content.startswith(MAGIC) or is_bytecode(content) or _STABLEHLO.search(content) or mesh or ins or outs:
        if function or extents or per_device or workgroups or subgroups or chip or backend != "numpy":
            raise ShardingError("StableHLO, HLO and plans take only --mesh, --in and --out. Leave other flags out.")
        with jax.enable_x64():
            results = _stablehlo(content, name, inputs, mesh, ins, outs)
    else:
        module = load(Document(name, files.text_of(content, name))).module
        if (found := find_kernels(module)) and (not function or function.removeprefix("@") in found):
            verify(module, chip)
            kernel = _entry(found, function, name)
            if not subgroups and lacks_subgroup_count(kernel):
                flags.tell("warning", "The kernel asks for its subgroup, and only one runs it. Give --subgroups.")
            given = arrays.load(inputs, argument_types(kernel))
            results = run_kernel(module, kernel, given, backend, _workgroups(workgroups), subgroups, chip)
        elif backend != "numpy" or workgroups or subgroups:
            raise ShardingError(f"{name} has no kernel. Leave --backend, --workgroups and --subgroups out.")
        else:
            results = _on_grid(module, name, inputs, function, extents or [], per_device)
    if output:
        arrays.save(output, results)
    for i, x in enumerate([] if output else results):
        print(f"result {i}, {x.dtype}{list(x.shape)}:\n{x}")


def _stablehlo(
    content: bytes, name: str, inputs: str | None, mesh: str | None, ins: list[str] | None, outs: list[str] | None
) -> list[np.ndarray]:
    if b"shardwright.mesh" in content and not content.startswith(MAGIC):
        text, own, arguments, results = read_partitioned(parse(content, name))
        settings = planned.settings_to_run(own)
        runner = Runner(DeviceProgram("main", lambda: text, settings.platform, arguments, results), settings.devices)
        return list(map(np.asarray, runner.run(runner.place(arrays.load(inputs, [port.type for port in arguments])))))
    plan = planned.plan_of(content, name, mesh, ins, outs, None, None, "search", False, None)
    planned.make_devices(plan.mesh.size)
    types = [type for type, _ in plan._body.ins[len(plan._caller.constants) :]]
    return list(map(np.asarray, plan.run(*arrays.load(inputs, types))))


def _entry(functions: Mapping[str, Op], wanted: str | None, name: str) -> Op:
    called = {op.attr("callee") for function in functions.values() for op in everything(function)}
    roots = [key for key, op in functions.items() if key not in called and op.attr("sym_visibility") != "private"]
    key = wanted.removeprefix("@") if wanted else "main" if "main" in functions or not roots else roots[0]
    if key not in functions:
        known = ", ".join(list(functions)[:8]) or "none with a body"
        raise ShardingError(
            f"{name} has no function @{key}. Choose one with --function: it has {known}.{suggestion(key, functions)}"
        )
    return functions[key]


def _on_grid(
    module: Op, name: str, inputs: str | None, function: str | None, extents: list[int], per_device: bool
) -> list[Any]:
    named = symbols(module)
    chosen = _entry({key: op for key, op in named.items() if op.name == "func.func" and op.regions}, function, name)
    program = GridFunction(named, chosen, extents)
    planned.make_devices(program.size)
    stacked = [type.with_shape((program.size, *type.shape)) for type in chosen.attr("function_type").inputs]
    return program(arrays.load(inputs, stacked if per_device else [type for _, type in program.ins]), per_device)


def _workgroups(text: str | None) -> tuple[int, ...]:
    if text is not None and not re.fullmatch(r"[1-9]\d{0,5}([,x][1-9]\d{0,5}){0,2}", text):
        raise ShardingError(f'--workgroups is "{text}". Give one to three positive numbers, such as 4,2.')
    return tuple(map(int, re.findall(r"\d+", text or "")))
