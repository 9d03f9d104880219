"""Traffic, read off the forms in which XLA's back ends write collectives."""

import pytest

from shardwright.report.compiled import traffic_in

TILE, WHOLE = "f32[8]{0}", "f32[32]{0}"
GROUPS = "replica_groups={{0,1,2,3}}"
# For each kind: the opcode, the operand, the result, and what a device receives.
KINDS = {
    "all_gather": ("all-gather", TILE, WHOLE, 96),
    "reduce_scatter": ("reduce-scatter", WHOLE, TILE, 96),
    "all_reduce": ("all-reduce", WHOLE, WHOLE, 192),
    "all_to_all": ("all-to-all", WHOLE, WHOLE, 96),
    "permute": ("collective-permute", WHOLE, WHOLE, 128),
}
FORMS = {
    "plain": "ROOT %c = {result} {op}(%x), {groups}",
    "start": """%s = ({operand}, {result}, u32[], u32[]) {op}-start(%x), {groups}
  ROOT %d = {result} {op}-done(%s)""",
    "start with only its result": """%s = {result} {op}-start(%x), {groups}
  ROOT %d = {result} {op}-done(%s)""",
    "update": """%s = (({operand}), {result}) {op}-start(%x), {groups}
  %u = (({operand}), {result}) {op}-update(%s)
  ROOT %d = {result} {op}-done(%u)""",
    "wrapped": """%s = (({operand}), {result}) async-start(%x), calls=%wrapped
  ROOT %d = {result} async-done(%s), calls=%wrapped""",
    "wrapped call": """%s = (({operand}), {result}) call-start(%x), to_apply=%wrapped
  ROOT %d = {result} call-done(%s)""",
}
MODULE = """%wrapped (x: {operand}) -> {result} {{
  %x = {operand} parameter(0)
  ROOT %c = {result} {op}(%x), {groups}
}}

ENTRY %main (x: {operand}) -> {result} {{
  %x = {operand} parameter(0)
  FORM
}}
"""


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("operands", [1, 3])
def test_a_collective_counts_once_however_it_is_written(form, operands):
    for kind, (op, *types, received) in KINDS.items():
        operand, result = types if operands == 1 else (f"({', '.join([type] * operands)})" for type in types)
        text = MODULE.replace("FORM", FORMS[form]).format(op=op, operand=operand, result=result, groups=GROUPS)
        assert traffic_in(text, 4) == (operands * received, {kind: 1})
