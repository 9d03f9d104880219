"""Passes, and the record of what each has made: a file to read, and a check that it is well formed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Program, Region, Value
from shardwright.core.ir.printer import format_program
from shardwright.core.ir.verify import InvalidProgram, verify
from shardwright.core.rules.verify import verify_shapes
from shardwright.core.sharding import Sharding
from shardwright.core.system import files

_MAX_NAME = 64  # of a folder, which file systems limit


class Pass(NamedTuple):
    """It returns a new program, which computes the same."""

    name: str
    run: Callable[[Program], Program]

    @staticmethod
    def on_main(name: str, rewrite: Callable[[Region], Region]) -> Pass:
        """A pass that rewrites only the main function."""
        return Pass(name, lambda program: program.with_body(rewrite(program.body)))


@dataclass(frozen=True)
class Debugging:
    """After each pass, write the program into a folder under `dump_to`, and `verify` it."""

    dump_to: str | os.PathLike[str] | None = None
    verify: bool = False

    @staticmethod
    def of(dump_to: str | os.PathLike[str] | None = None) -> Debugging:
        """With the defaults that the environment gives. What is dumped is verified too."""
        dump_to = dump_to or os.environ.get("SHARDWRIGHT_DUMP_TO") or None
        return Debugging(dump_to, dump_to is not None or os.environ.get("SHARDWRIGHT_VERIFY", "0") not in ("", "0"))


class Recorder:
    """Follows one program through its passes. Its dumps get a folder of their own, and are numbered in order."""

    def __init__(self, debugging: Debugging, name: str) -> None:
        self.debugging = debugging
        self._name = name
        self._folder: Path | None = None
        self._dumps = 0
        self._checked_ops: set[Hashable] = set()

    def run(self, passes: Iterable[Pass], program: Program) -> Program:
        for name, run in passes:
            program = run(program)
            self.record(name, program)
        return program

    def record(self, name: str, program: Program, shardings: Mapping[Value, Sharding] | None = None) -> None:
        """`program` is what the pass `name` has made. With `shardings`, it has only chosen those for it."""
        self.dump(f"{name}.txt", lambda: format_program(program, shardings) + "\n")
        if shardings is None:
            self.check(name, lambda: verify(program))
            self.check(name, lambda: verify_shapes(program, self._checked_ops))

    def check(self, name: str, verifier: Callable[[], object]) -> None:
        if not self.debugging.verify:
            return
        try:
            verifier()
        except InvalidProgram as error:
            raise InvalidProgram(f"After the pass {name} on {self._name}: {error}") from None

    def dump(self, file_name: str, text: Callable[[], str]) -> None:
        if self.debugging.dump_to is None:
            return
        if self._folder is None:
            self._folder = _new_folder(Path(self.debugging.dump_to).expanduser(), self._name)
        files.write(self._folder / f"{self._dumps:02}-{file_name}", text().encode(errors="replace"))
        self._dumps += 1


def _new_folder(parent: Path, name: str) -> Path:
    """The first of name.0, name.1 and so on that no other program, and no other process, has taken."""
    stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:_MAX_NAME]
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count():
            with suppress(FileExistsError):
                (parent / f"{stem}.{number}").mkdir()
                break
    except OSError as error:
        raise ShardingError(f"Cannot dump to {parent}: {error.strerror}. Give a folder that can be written.") from None
    return parent / f"{stem}.{number}"
