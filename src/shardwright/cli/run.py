"""`shardwright run`: run a module or a saved plan on the arrays of a file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import jax
import numpy as np
import typer

from shardwright.api.container import MAGIC
from shardwright.api.settings import Settings
from shardwright.cli import arrays, options
from shardwright.cli.planning import PlanFlags, plan_content, request_cpu_devices
from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.ir import Op
from shardwright.core.ir.program import walk_all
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

# A line, outside comments, that only StableHLO or HLO has.
_STABLEHLO = re.compile(rb'(?m)^(?:[^/\n]*?[\s"](?:stablehlo|chlo|sdy)\.\w|[^/\n]*?\bmhlo\.|\W*HloModule\b)')
_MAX_NAMES_SHOWN = 8


class _MlirFlags(NamedTuple):
    """The flags that are only for MLIR's own dialects, with their defaults."""

    function: str | None = None
    extents: Sequence[int] = ()
    per_device: bool = False
    backend: Literal["numpy", "opencl"] = "numpy"
    workgroups: str | None = None
    subgroups: int | None = None
    chip: str | None = None

    @property
    def ask_for_kernel(self) -> bool:
        return bool(self.backend != "numpy" or self.workgroups or self.subgroups)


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
    chip: options.Chip = None,
    mesh: options.MeshFlag = None,
    ins: options.Ins = None,
    outs: options.Outs = None,
) -> None:
    """Run a module, partitioned or not, on JAX's devices; or an XeGPU kernel, at any level."""
    name = options.name_of(file)
    content = files.read(file)
    flags = _MlirFlags(function, tuple(extents or ()), per_device, backend, workgroups, subgroups, chip)
    if mesh or ins or outs or _is_stablehlo_or_plan(content):
        if flags != _MlirFlags():
            raise ShardingError("StableHLO, HLO and plans take only --mesh, --in and --out. Leave other flags out.")
        with jax.enable_x64():
            results = _run_stablehlo(content, name, inputs, PlanFlags(mesh=mesh, ins=ins, outs=outs))
    else:
        results = _run_mlir(content, name, inputs, flags)
    if output:
        arrays.save(output, results)
        return
    for number, result in enumerate(results):
        print(f"result {number}, {result.dtype}{list(result.shape)}:\n{result}")


def _is_stablehlo_or_plan(content: bytes) -> bool:
    return content.startswith(MAGIC) or is_bytecode(content) or bool(_STABLEHLO.search(content))


def _run_stablehlo(content: bytes, name: str, inputs: str | None, flags: PlanFlags) -> list[np.ndarray]:
    if b"shardwright.mesh" in content and not content.startswith(MAGIC):
        return _run_per_device_module(content, name, inputs)
    plan = plan_content(content, name, flags)
    request_cpu_devices(plan.mesh.size)
    types = [type for type, _ in plan._body.ins[len(plan._caller.constants) :]]
    return list(map(np.asarray, plan.run(*arrays.load(inputs, types))))


def _run_per_device_module(content: bytes, name: str, inputs: str | None) -> list[np.ndarray]:
    """Run what `shardwright partition` has written."""
    text, mesh, arguments, results = read_partitioned(parse(content, name))
    request_cpu_devices(mesh.size)
    settings = Settings(mesh)
    runner = Runner(DeviceProgram("main", lambda: text, settings.platform, arguments, results), settings.devices)
    args = arrays.load(inputs, [port.type for port in arguments])
    return list(map(np.asarray, runner.run(runner.place(args))))


def _run_mlir(content: bytes, name: str, inputs: str | None, flags: _MlirFlags) -> list[np.ndarray]:
    module = load(Document(name, files.text_of(content, name))).module
    kernels = find_kernels(module)
    if kernels and (not flags.function or flags.function.removeprefix("@") in kernels):
        verify(module, flags.chip)
        return _launch(module, _choose_function(kernels, flags.function, name), inputs, flags)
    if flags.ask_for_kernel:
        raise ShardingError(f"{name} has no kernel. Leave --backend, --workgroups and --subgroups out.")
    return _run_on_grid(module, name, inputs, flags)


def _launch(module: Op, kernel: Op, inputs: str | None, flags: _MlirFlags) -> list[np.ndarray]:
    if not flags.subgroups and lacks_subgroup_count(kernel):
        options.print_diagnostic("warning", "The kernel asks for its subgroup, and only one runs it. Give --subgroups.")
    args = arrays.load(inputs, argument_types(kernel))
    workgroups = _parse_workgroups(flags.workgroups)
    return run_kernel(module, kernel, args, flags.backend, workgroups, flags.subgroups, flags.chip)


def _run_on_grid(module: Op, name: str, inputs: str | None, flags: _MlirFlags) -> list[np.ndarray]:
    named = symbols(module)
    defined = {symbol: op for symbol, op in named.items() if op.name == "func.func" and op.regions}
    function = _choose_function(defined, flags.function, name)
    program = GridFunction(named, function, flags.extents)
    request_cpu_devices(program.size)
    if flags.per_device:
        types = [tile.with_shape((program.size, *tile.shape)) for tile in function.attr("function_type").inputs]
    else:
        types = [port.type for port in program.ins]
    return program(arrays.load(inputs, types), flags.per_device)


def _choose_function(functions: Mapping[str, Op], wanted: str | None, file_name: str) -> Op:
    symbol = wanted.removeprefix("@") if wanted else _default_function(functions)
    if symbol not in functions:
        known = ", ".join(list(functions)[:_MAX_NAMES_SHOWN]) or "none with a body"
        raise ShardingError(
            f"{file_name} has no function @{symbol}. Choose one with --function: it has {known}."
            f"{suggestion(symbol, functions)}"
        )
    return functions[symbol]


def _default_function(functions: Mapping[str, Op]) -> str:
    """Return main, or else the first public function that none calls."""
    if "main" in functions:
        return "main"
    called = {op.attr("callee") for function in functions.values() for op in walk_all(function)}
    for symbol, function in functions.items():
        if symbol not in called and function.attr("sym_visibility") != "private":
            return symbol
    return "main"


def _parse_workgroups(text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    if not re.fullmatch(r"[1-9]\d{0,5}([,x][1-9]\d{0,5}){0,2}", text):
        raise ShardingError(f'--workgroups is "{text}". Give one to three positive numbers, such as 4,2.')
    return tuple(map(int, re.split("[,x]", text)))
