"""The verifier finds each kind of damage, and the printer shows each kind of difference."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardwright as sw
from shardwright.core.ir import Dense, Op, Program, Region, Source, Struct, Table, Type, Value
from shardwright.core.ir.printer import format_program
from shardwright.core.ir.verify import InvalidProgram, verify
from shardwright.core.rules.verify import verify_shapes
from shardwright.core.sharding import Constraint
from tests.support import numbers
from tests.support.forced import Forced

MATRIX, INDEX = Type((4, 6), "f32"), Type((), "i32")
X = sw.Mesh.of({"x": 2}).axes


def only(name, operands, results, regions=(), **attrs):
    args, made = tuple(map(Value, operands)), tuple(map(Value, results))
    return Program(Region(args, (Op(name, args, made, tuple(attrs.items()), tuple(regions)),), made))


def passing(*types, returned=slice(None)):
    args = tuple(map(Value, types))
    return Region(args, (), args[returned])


def leaking():
    """It returns a value from inside a branch."""
    index, inner = Value(INDEX), Value(MATRIX)
    branch = Region((), (Op("test.make", (), (inner,)),), ())
    return Program(Region((index,), (Op("sw.case", (index,), (), (), (branch,)),), (inner,)))


def out_of_order():
    first, second = Value(MATRIX), Value(MATRIX)
    return Program(Region((), (Op("test.use", (second,), (first,)), Op("test.make", (), (second,))), (first,)))


def defined_twice():
    x = Value(MATRIX)
    return Program(Region((x,), (Op("test.make", (), (x,)),), (x,)))


DAMAGED = {
    "not defined before its use": out_of_order(),
    "returns a value that is not defined": leaking(),
    "defined twice": defined_twice(),
    "has no hash": only("test.op", [], [], sizes=[1, 2]),
    r"the results, number 0 is i32\[\] and not f32": only("sw.copy", [MATRIX], [INDEX]),
    "a branch's results are 0 and not 1": only("sw.case", [INDEX], [MATRIX], [passing()]),
    "a condition gives one boolean": only("sw.while", [INDEX], [INDEX], [passing(INDEX), passing(INDEX)]),
    "the body's results are 2 and not 1": only("sw.scan", [INDEX] * 3 + [MATRIX], [MATRIX], [passing(INDEX, MATRIX)]),
    "the bounds": only("sw.scan", [INDEX, INDEX, MATRIX], [], [passing(INDEX, returned=slice(0))]),
    r"the result is not f32\[8,6\]": only("sw.all_gather", [MATRIX], [MATRIX], axes=X, dim=0),
    "no permutation": only("sw.permute", [MATRIX], [MATRIX], axes=X, pairs=Table.of(np.array([(0, 1), (1, 1)]))),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_damage_is_found_and_can_be_printed(fault):
    with pytest.raises(InvalidProgram, match=fault):
        verify(DAMAGED[fault])
    assert "return" in format_program(DAMAGED[fault])


def test_shapes_are_checked_against_the_rule():
    verify_shapes(only("stablehlo.transpose", [MATRIX], [MATRIX.with_shape((6, 4))], permutation=(1, 0)))
    with pytest.raises(InvalidProgram, match="a dimension of 4 where 6 belongs"):
        verify_shapes(only("stablehlo.transpose", [MATRIX], [MATRIX], permutation=(1, 0)))


def test_a_stacked_output_must_not_be_read_in_its_loop():
    text = jax.jit(lambda xs: lax.map(jnp.tanh, xs)).lower(numbers(4, 3)).as_text()
    program = Forced(text, x=2).program
    (scan,) = [op for op in program.body.ops if op.name == "sw.scan"]
    (body,) = scan.regions
    peeking = scan.with_regions([body.with_ops([Op("test.use", body.args[1:], ()), *body.ops])])
    with pytest.raises(InvalidProgram, match="a stacked output is read"):
        verify(program.with_body(program.body.with_ops(peeking if op is scan else op for op in program.body.ops)))


def test_programs_that_differ_print_differently():
    mesh = sw.Mesh.of({"x": 4, "y": 2})
    rows, columns, half = (sw.Sharding.parse(text, mesh) for text in ("x, _", "_, x", "x:(1)2, _"))
    attributes = [
        *(None, True, 1, 1.0, "1", "True", 0.0, -0.0, (), (1,), ((1,),), range(1, 2), "a\nb", "a\\nb"),
        *(Dense.splat(1, INDEX), Dense.splat(2, INDEX), Dense.splat(1, INDEX.with_shape((1,)))),
        *(Struct("s", (("a", 1),)), Struct("s", (("b", 1),)), Struct("t", (("a", 1),))),
        *(rows, columns, half, Constraint(rows), Constraint(rows, frozenset({1})), Constraint(rows, barred=X)),
    ]
    programs = [only("test.op", [MATRIX], [MATRIX], value=value) for value in attributes]
    types = [MATRIX, MATRIX.with_dtype("bf16"), MATRIX._replace(form="vector<{}>"), INDEX, Type.scalar("i32")]
    programs += [only("test.op", [type], []) for type in types]
    x, y, zeros = Value(MATRIX), Value(MATRIX), Value(MATRIX, 0.0)
    use = Op("test.op", (x, y), ())
    kernel = object()
    ops = [use, use.with_operands((y, x)), use.with_results([Value(MATRIX)]), use.with_results([zeros])]
    ops += [use.with_regions([Region((), (), (value,))]) for value in (x, y)]
    ops += [replace(use, location=lambda source=source: source) for source in (Source("a", 1), Source("a", 1, "f"))]
    ops += [use.with_attrs({"a": kernel, "b": other}) for other in (kernel, object())]
    programs += [Program(Region((x, y), (op,), ())) for op in ops]
    programs.append(replace(programs[-1], functions=(("f", passing()),)))
    assert len(set(map(format_program, programs))) == len(programs)
