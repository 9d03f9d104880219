"""MLIR's text, in custom and generic form, to and from our IR. `dialects` says how each op is spelled.

From the bottom up: `places` (errors that point into a text), `literals` (types, constants and affine maps), `tokens`
(a cursor in a text), `kinds` (attributes), `syntax` (the notation for ops), and then `parser` and `printer`.
"""
