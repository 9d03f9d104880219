"""Give each node of a graph a label, at the least total cost of nodes and edges. Nothing here knows of tensors.

`problem` has the terms, and `solve` is the way in. There are two searches.

Without a memory limit, all is NumPy: `eliminate` removes the nodes that can be solved exactly, `tie` labels repeated
nodes once, `messages` ranks the labels of the rest, and `exact` searches among the best of those.

Under a limit, `limited` leads: `shrink` uses what is forbidden to make the problem smaller, `prices` puts a price on
memory, `relaxation` labels at those prices, and `moves` mends the result. These work on the arrays of `flat`, with the
compiled loops of `kernels`.

Budgets count iterations, random numbers are seeded and ties break by order, so every process finds the same labels.
"""

from shardwright.core.solver.problem import Memory, Problem, Solution
from shardwright.core.solver.solve import solve

__all__ = ["Memory", "Problem", "Solution", "solve"]
