"""Passes that bring a program into the form that the rules expect. None of them changes what it computes.

`stablehlo.dialect` has their order.
"""
