"""Passes that bring a program into the form that the rules expect. None of them changes what it computes.

`stablehlo.dialect` has their order. The *producer* of a value is the op that has it as a result, and its *users* are
the ops that read it. *Views* are explained in `core.sharding.view`.
"""
