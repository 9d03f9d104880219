"""Passes that bring a program into the form that the rules expect. None of them changes what it computes."""

from collections.abc import Mapping

from shardwright.core.ir import Program, Region
from shardwright.stablehlo.rewrites.compose import compose_views
from shardwright.stablehlo.rewrites.inline import inline
from shardwright.stablehlo.rewrites.prune import prune
from shardwright.stablehlo.rewrites.simple import simplify
from shardwright.stablehlo.rewrites.splits import split_weights
from shardwright.stablehlo.rewrites.stencil import share_halos
from shardwright.stablehlo.rewrites.turns import in_turn


def prepare(functions: Mapping[str, Region], main: str, name: str) -> Program:
    program = inline(functions, main, name)
    body = prune(compose_views(share_halos(split_weights(simplify(program.body)))))
    return Program(in_turn(body), name, program.functions)
