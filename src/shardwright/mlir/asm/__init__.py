"""MLIR's text, in custom and generic form, to and from our IR. It knows no op: `dialects` says how each is spelled."""
