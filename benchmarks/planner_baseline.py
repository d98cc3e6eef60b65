"""ONNX Runtime's own budget rule, which only its CUDA provider obeys, on the planner's model of time and memory.

The rule adds up a cost for each node in execution order, and stops for good at the first one past the limit.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from vrambudget._costs import arenas
from vrambudget._costs.providers import CUDA
from vrambudget._graph.sizing import smallest_sizes
from vrambudget._graph.tensors import Node, Tensor
from vrambudget._planner.analysis import Analysis
from vrambudget._planner.problem import Choice, Problem

_SAFETY_FACTOR = 1.5
# Weights and live tensors alone: no workspace, no rounding and no arena slack.
NO_MARGINS = dataclasses.replace(CUDA, held_bytes=arenas.exact, workspace=lambda _: [], weight_grain=1)


def rule_variants(analysis: Analysis, room_bytes: int) -> dict[str, Choice]:
    """Return the placement from each of the three ways in which the rule can cost a node."""
    least = smallest_sizes(analysis.request.model, analysis.request.shapes)
    workspace = analysis.problem.provider.workspace

    def written(node: Node, static_only: bool = False) -> int:
        return sum(t.size_bytes for t in node.writes if not static_only or least.get(t.name) == t.size_bytes)

    def recorded(node: Node, weights: int) -> int:
        return sum(t.size_bytes for t in node.reads if not t.weight) + weights + written(node) + sum(workspace(node))

    costs = {
        "static shapes": lambda node, weights: _SAFETY_FACTOR * (weights + written(node, static_only=True)),
        "shapes given": lambda node, weights: _SAFETY_FACTOR * (weights + written(node)),
        "statistics file": recorded,
    }
    return {name: _fill(analysis.problem, cost, room_bytes) for name, cost in costs.items()}


def rule_seconds(analysis: Analysis, room_bytes: int) -> float:
    """The fastest variant that really fits, or the CPU alone if all overshoot."""
    problem = analysis.problem
    fitting = [choice for choice in rule_variants(analysis, room_bytes).values() if problem.fits(choice, room_bytes)]
    return min(map(problem.seconds, fitting), default=problem.cpu_seconds)


def longest_prefix_seconds(problem: Problem, room_bytes: int) -> float:
    """The rule with its limit tuned by trial to fill the budget, which is more than ONNX Runtime does."""
    groups = list(dict.fromkeys(problem.group_of[_in_order(problem)].tolist()))
    low, high = 0, len(groups) + 1
    while high - low > 1:
        middle = (low + high) // 2
        fits = problem.fits(np.isin(np.arange(problem.size), groups[:middle]), room_bytes)
        low, high = (middle, high) if fits else (low, middle)
    return problem.seconds(np.isin(np.arange(problem.size), groups[:low]))


def _in_order(problem: Problem) -> list[int]:
    order = problem.flows.schedule([False] * len(problem.flows.nodes)).order
    return [node for node in order if problem.group_of[node] >= 0]


def _fill(problem: Problem, cost: Callable[[Node, int], float], limit_bytes: int) -> Choice:
    choice, total = np.zeros(problem.size, bool), 0.0
    counted: set[Tensor] = set()
    for index in _in_order(problem):
        node = problem.flows.nodes[index]
        weights = {tensor for tensor in node.reads if tensor.weight} - counted
        total += cost(node, sum(tensor.size_bytes for tensor in weights))
        if total > limit_bytes:
            break
        counted |= weights
        choice[problem.group_of[index]] = True
    return choice
