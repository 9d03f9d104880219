"""Write a lane's program as OpenCL C with sub-groups, and run it.

`generate` walks the kernel. Each of its `values` is represented by C expressions, which are `terms`. The ops go to
`vectors` (with `scalars`), `across_lanes`, `control_flow` and `memory` (with `addresses`), which add lines to a
`writer`. `runtime` builds the text and runs it.
"""
