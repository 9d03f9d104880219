"""`shardwright opt`: read MLIR, run passes, and write it again, with the flags of mlir-opt."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shardwright.cli import options
from shardwright.cli.pipeline import ALIASES, PASSES, parse_pipeline, run_pipeline
from shardwright.core.errors import ShardingError
from shardwright.core.system import files
from shardwright.core.system.collector import without_collection
from shardwright.core.target.hardware_file import find_hardware
from shardwright.mlir.asm.expected import find_mismatches
from shardwright.mlir.asm.places import Diagnostic, Document
from shardwright.mlir.dialects import dump, load
from shardwright.xegpu.verify import verify

NOTES = "Passes run in the order given.\n\n" + "".join(f"--{name}: {text}.\n\n" for name, text in PASSES.items())
_CHUNK_MARKER = "// -----"
# Two of MLIR's passes have no dash in their names. They match too, so that they are refused as passes.
_MLIR_FLAG = re.compile(r"--?(?P<name>\w+-[\w-]+|cse|canonicalize)(?:=(?P<value>.*))?", re.DOTALL)

Warn = Callable[[ShardingError], object]


class Command(TyperCommand):
    """MLIR's flags may have one dash, and its passes are flags whose order counts."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        normalized = [arg if before == "-o" else self._normalize(arg) for before, arg in pairwise(["", *args])]
        return super().parse_args(ctx, normalized)

    def _normalize(self, arg: str) -> str:
        """Give a flag two dashes, and write a pass as a pipeline of its own."""
        flag = _MLIR_FLAG.fullmatch(arg)
        if not flag:
            return arg
        name = flag["name"]
        if any(f"--{name}" in parameter.opts for parameter in self.params):
            return f"--{arg.lstrip('-')}"
        pass_options = (flag["value"] or "").strip("{}")
        return "--pass-pipeline=" + ALIASES.get(name, name) + "{" + pass_options + "}"


def opt(
    file: Annotated[str, typer.Argument(metavar="FILE", help="MLIR text; - for standard input.")] = "-",
    output: Annotated[str, typer.Option("--output", "-o", help="Where to write; - for standard output.")] = "-",
    pipelines: Annotated[
        list[str] | None, typer.Option("--pass-pipeline", help="Passes, as in builtin.module(shard-partition).")
    ] = None,
    split: Annotated[
        bool, typer.Option("--split-input-file", help=f"Treat what lies between {_CHUNK_MARKER} alone.")
    ] = False,
    verify_diagnostics: Annotated[
        bool, typer.Option("--verify-diagnostics", help="Check diagnostics against expected-error comments.")
    ] = False,
    generic: Annotated[bool, typer.Option("--mlir-print-op-generic", help="Write ops in generic form.")] = False,
    spelling: Annotated[
        str | None, typer.Option(help="shard as in LLVM 22, or mesh as in 20 and 21. By default that of the input.")
    ] = None,
    chip: options.Chip = None,
    older: Annotated[bool, typer.Option("--sg-map", help="Verify XeGPU by the rules of the era of sg_map.")] = False,
    hardware: options.HardwareFlag = "h100",
    dump_to: options.DumpTo = None,
    _: Annotated[bool, typer.Option("--allow-unregistered-dialect", "--mlir-print-local-scope", hidden=True)] = False,
) -> None:
    """Run passes on MLIR's Shard and XeGPU dialects, as mlir-opt does."""
    if spelling not in (None, "shard", "mesh"):
        raise ShardingError(f'--spelling is "{spelling}". Use shard or mesh.')
    passes = [step for text in pipelines or () for step in parse_pipeline(text)]
    prices = find_hardware(hardware)

    def transform(document: Document, warn: Warn) -> str:
        with without_collection():
            loaded = load(document)
            verify(loaded.module, chip, older)
            module = run_pipeline(loaded.module, passes, prices, warn, chip, dump_to)
            return dump(module, spelling or loaded.spelling, generic)

    texts = []
    failed = False
    for document in _read_chunks(file, split):
        text, diagnostics = _collect_diagnostics(transform, document)
        texts.append(text)
        if verify_diagnostics:
            placed = [(severity, found) for severity, found in diagnostics if isinstance(found, Diagnostic)]
            diagnostics = [("error", mismatch) for mismatch in find_mismatches(document, placed)]
        for severity, diagnostic in diagnostics:
            options.print_diagnostic(severity, diagnostic)
            failed |= severity == "error"
    if not failed or output == "-":
        files.write(output, f"{_CHUNK_MARKER}\n".join(texts).encode())
    if failed:
        raise typer.Exit(1)


def _read_chunks(file: str, split: bool) -> Iterator[Document]:
    name = options.name_of(file)
    text = files.text_of(files.read(file), name)
    chunks = re.split(rf"(?m)^[ \t]*{_CHUNK_MARKER}[ \t]*$", text) if split else [text]
    lines_before = 0
    for chunk in chunks:
        yield Document(name, chunk, lines_before)
        lines_before += chunk.count("\n")


def _collect_diagnostics(
    transform: Callable[[Document, Warn], str], document: Document
) -> tuple[str, list[tuple[str, ShardingError]]]:
    """Return the new text, which is empty after an error, and each diagnostic with its severity."""
    diagnostics: list[tuple[str, ShardingError]] = []
    try:
        text = transform(document, lambda warning: diagnostics.append(("warning", warning)))
    except Diagnostic as error:
        text = ""
        diagnostics.append(("error", error))
    return text, diagnostics
