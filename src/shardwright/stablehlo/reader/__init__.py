"""Read StableHLO, with Shardy's and XLA's annotations, and HLO text.

parse        text or bytecode to an MLIR module
module       an MLIR module to a `Module`: its mesh, its functions and its boundary
functions    the walk over functions, regions and ops
convert      one MLIR type, attribute or location to ours
meshes       the meshes that a module declares, and which of them to plan for
shardings    Shardy's and XLA's shardings to constraints on the mesh that is planned for
hlo          HLO text, and the text of XLA's shardings
partitioned  the boundary of a module that Shardwright wrote
"""
