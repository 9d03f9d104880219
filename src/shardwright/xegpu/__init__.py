"""Inside one device: XeGPU's layouts, and the kernels that they distribute. docs/xegpu.md describes both.

A kernel is run by a grid of workgroups. A workgroup consists of subgroups, and a subgroup of lanes that go in step.
A kernel may be written for any of the three. Its layouts say which subgroup and which lane own each element.

    levels, layout, draw            layouts, which know nothing of MLIR
    dialect, descriptors, accesses  the dialect's syntax, types and memory accesses
    chips, lane_groups              facts about the hardware
    kernel                          facts about a whole kernel
    verify/                         which ops are valid
    passes/                         from a workgroup's program to a lane's
    simulator/, opencl/             the two back ends, between which `launch` chooses
"""
