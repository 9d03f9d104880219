"""`shardwright opt`: read MLIR, run passes, and write it again, with the flags of mlir-opt."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardwright.cli import options as flags
from shardwright.cli.pipeline import ALIASES, PASSES, Pass, apply, parse_pipeline
from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware_file import find_hardware
from shardwright.mlir.asm.expected import find_mismatches
from shardwright.mlir.asm.places import Diagnostic, Document
from shardwright.mlir.dialects import dump, load
from shardwright.xegpu.verify import verify

NOTES = "Passes run in the order given.\n\n" + "".join(f"--{name}: {text}.\n\n" for name, text in PASSES.items())
_MARKER = "// -----"


class Command(TyperCommand):
    """MLIR's flags may have one dash, and its passes are flags whose order counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled = []
        for before, arg in zip(["", *args], args, strict=False):
            flag = re.fullmatch(r"--?(\w+-[\w-]+|cse|canonicalize)(=.*)?", arg, re.DOTALL) if before != "-o" else None
            if flag and not any(f"--{flag[1]}" in parameter.opts for parameter in self.params):
                arg = f"--pass-pipeline={ALIASES.get(flag[1], flag[1])}{{{(flag[2] or '=')[1:].strip('{}')}}}"
            spelled.append(f"--{arg.lstrip('-')}" if flag else arg)
        return super().parse_args(ctx, spelled)


def _chunks(name: str, text: str, split: bool) -> Iterator[Document]:
    skipped = 0
    for chunk in re.split(rf"(?m)^[ \t]*{_MARKER}[ \t]*$", text) if split else [text]:
        yield Document(name, chunk, skipped)
        skipped += chunk.count("\n")


def opt(
    file: Annotated[str, typer.Argument(metavar="FILE", help="MLIR text; - for standard input.")] = "-",
    output: Annotated[str, typer.Option("--output", "-o", help="Where to write; - for standard output.")] = "-",
    pipelines: Annotated[
        list[str] | None, typer.Option("--pass-pipeline", help="Passes, as in builtin.module(shard-partition).")
    ] = None,
    split: Annotated[
        bool, typer.Option("--split-input-file", help=f"Treat what lies between {_MARKER} alone.")
    ] = False,
    expecting: Annotated[
        bool, typer.Option("--verify-diagnostics", help="Check diagnostics against expected-error comments.")
    ] = False,
    generic: Annotated[bool, typer.Option("--mlir-print-op-generic", help="Write ops in generic form.")] = False,
    spelling: Annotated[
        str | None, typer.Option(help="shard as in LLVM 22, or mesh as in 20 and 21. By default that of the input.")
    ] = None,
    chip: flags.Chip = None,
    older: Annotated[bool, typer.Option("--sg-map", help="Verify XeGPU by the rules of the era of sg_map.")] = False,
    hardware: flags.HardwareFlag = "h100",
    dump_to: flags.DumpTo = None,
    _: Annotated[bool, typer.Option("--allow-unregistered-dialect", "--mlir-print-local-scope", hidden=True)] = False,
) -> None:
    """Run passes on MLIR's Shard and XeGPU dialects, as mlir-opt does."""
    if spelling not in (None, "shard", "mesh"):
        raise ShardingError(f'--spelling is "{spelling}". Use shard or mesh.')
    passes: Sequence[Pass] = [found for text in pipelines or () for found in parse_pipeline(text)]
    name, machine, written, failed = flags.name_of(file), find_hardware(hardware), [], False
    for document in _chunks(name, files.text_of(files.read(file), name), split):
        found, warnings = list[tuple[str, Any]](), list[ShardingError]()
        try:
            with without_collection():
                module, own = load(document)
                verify(module, chip, older)
                module = apply(module, passes, machine, warnings.append, chip, dump_to)
                written.append(dump(module, spelling or own, generic))
        except Diagnostic as error:
            found.append(("error", error))
            written.append("")
        found[:0] = [("warning", warning) for warning in warnings]
        for severity, diagnostic in [("error", d) for d in find_mismatches(document, found)] if expecting else found:
            flags.tell(severity, diagnostic)
            failed |= severity == "error"
    if not failed or output == "-":
        files.write(output, f"{_MARKER}\n".join(written).encode())
    if failed:
        raise typer.Exit(1)
