"""Read a StableHLO module into our IR.

Tuples are taken apart, and Shardy's and XLA's annotations become constraints. Calls stay, for the inliner.

>>> from shardwright.stablehlo.reader.parse import parse
>>> text = "func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> { return %x : tensor<8xf32> }"
>>> module = read(parse(text, "same.mlir"), Mesh.parse("x=2"), "same.mlir")
>>> print(module.program.body.args[0].type, "at", module.home)
f32[8] at same.mlir:1
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Program, Region, Source
from shardwright.core.sharding import Constraint, Mesh
from shardwright.stablehlo.reader import hlo
from shardwright.stablehlo.reader.convert import source_of
from shardwright.stablehlo.reader.functions import CONSUMED_ATTRIBUTES, FunctionReader
from shardwright.stablehlo.reader.gspmd import raise_manual_regions
from shardwright.stablehlo.reader.handlers import HANDLERS
from shardwright.stablehlo.reader.meshes import inlined_meshes, main_mesh, mesh_of
from shardwright.stablehlo.reader.shardings import ShardingReader
from shardwright.stablehlo.rewrites.inline import inline


class Module(NamedTuple):
    """Functions by name, with calls still in them; and what the module says of the boundary of `main`."""

    name: str
    mesh: Mesh
    functions: dict[str, Region]
    main: str
    in_shardings: list[Constraint | None]
    out_shardings: list[Constraint | None]
    argument_attrs: list[dict[str, str]]  # all but the shardings, as text
    result_attrs: list[dict[str, str]]
    home: Source  # where `main` is defined
    fingerprint: Callable[[], str | None]  # of its text and source lines; None if it refers to Python objects

    @property
    def program(self) -> Program:
        others = tuple((name, body) for name, body in self.functions.items() if name != self.main)
        return Program(self.functions[self.main], self.name, others)


def read(
    module: ir.Module, mesh: Mesh | None, name: str, hosted: Sequence[object] = (), otherwise: Mesh | None = None
) -> Module:
    """Without `mesh`, the module's own is taken, or else `otherwise`. `name` stands for the module in messages.

    A custom call may refer to one of the Python objects `hosted` by its number, and gets it as `sw.hosted`.
    """
    functions = _symbols(module, "func.func")
    meshes = {symbol: mesh_of(op.attributes["mesh"]) for symbol, op in _symbols(module, "sdy.mesh").items()}
    main = _find_main(functions, name)
    mesh = mesh or main_mesh(module, meshes)
    is_inferred = not mesh
    if not mesh:
        text = module.operation.get_asm(large_elements_limit=0, assume_verified=True)
        meshes |= inlined_meshes(text, module.context)
        mesh = main_mesh(module, meshes) or hlo.infer_mesh(text) or otherwise
    if not mesh:
        raise ShardingError(f'{name} declares no mesh. Give one, such as "data=2,model=4".')
    argument_attrs = _boundary_attributes(functions[main], "arg_attrs")
    result_attrs = _boundary_attributes(functions[main], "res_attrs")
    home = partial(source_of, functions[main].location, name)

    shardings = ShardingReader(mesh, meshes, is_inferred)
    reader = FunctionReader(functions, HANDLERS, shardings, name, hosted)
    try:
        body = reader.read_main(main)
        reader.location = home
        in_shardings = shardings.on_boundary(argument_attrs, body.args)
        out_shardings = shardings.on_boundary(result_attrs, body.returns)
    except ShardingError as error:
        place = reader.location()
        raise ShardingError(f"{place if place.file else name}: {error}") from None

    bodies = reader.bodies
    if shardings.has_seen_manual or reader.has_hlo_ports:
        flat = inline(Program(body, main, tuple(bodies.items())))
        body, in_shardings, out_shardings = raise_manual_regions(flat.body, mesh, in_shardings, out_shardings)
        bodies = {**dict(flat.functions), main: body}

    def fingerprint() -> str | None:
        if hosted:
            return None
        text = name + module.operation.get_asm(enable_debug_info=True, assume_verified=True)
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()

    title = module.operation.attributes.get("sym_name")
    return Module(
        name=title.value if title else "main",
        mesh=mesh,
        functions=bodies,
        main=main,
        in_shardings=in_shardings,
        out_shardings=out_shardings,
        argument_attrs=list(map(_as_text, argument_attrs)),
        result_attrs=list(map(_as_text, result_attrs)),
        home=home(),
        fingerprint=fingerprint,
    )


def _symbols(module: ir.Module, op_name: str) -> dict[str, ir.Operation]:
    """The ops of one kind at the top of a module, by their symbols."""
    ops = [view.operation for view in module.body.operations]
    return {op.attributes["sym_name"].value: op for op in ops if op.name == op_name}


def _find_main(functions: Mapping[str, ir.Operation], name: str) -> str:
    """The function named main, or else the only public one."""
    if "main" in functions:
        return "main"
    public = [symbol for symbol, op in functions.items() if "private" not in str(op.attributes.get("sym_visibility"))]
    if len(public) != 1:
        raise ShardingError(f"{name} has no function named main. Give the function to partition that name.")
    return public[0]


def _boundary_attributes(function: ir.Operation, key: str) -> list[ir.DictAttr]:
    return [ir.DictAttr(entry) for entry in function.attributes.get(key) or ()]


def _as_text(attributes: ir.DictAttr) -> dict[str, str]:
    return {named.name: str(named.attr).strip('"') for named in attributes if named.name not in CONSUMED_ATTRIBUTES}
