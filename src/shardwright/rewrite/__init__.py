"""Passes that bring a program into the form that the rules expect. None of them changes what it computes."""

from collections.abc import Mapping

from shardwright.ir import Program, Region
from shardwright.rewrite.compose import compose_views
from shardwright.rewrite.inline import inline
from shardwright.rewrite.prune import prune
from shardwright.rewrite.simple import simplify
from shardwright.rewrite.splits import split_weights
from shardwright.rewrite.stencil import share_halos
from shardwright.rewrite.turns import in_turn


def prepare(functions: Mapping[str, Region], main: str, name: str) -> Program:
    program = inline(functions, main, name)
    body = prune(compose_views(share_halos(split_weights(simplify(program.body)))))
    return Program(in_turn(body), name, program.functions)
