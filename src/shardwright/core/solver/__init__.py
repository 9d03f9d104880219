"""Give each node of a graph a label, at the least total cost of nodes and edges. Nothing here knows of tensors."""

from shardwright.core.solver.problem import Memory, Problem, Solution
from shardwright.core.solver.solve import solve

__all__ = ["Memory", "Problem", "Solution", "solve"]
