"""The thorough search: the placement as a mixed-integer program on HiGHS, limited by work and not by the clock.

The program's memory is linear: the weights, plus a factor times the most that is live at once, where a tensor that
touches the GPU is live from its making to its last use. Each answer is then checked against the full estimate.
"""

from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy import sparse

from .._costs.flows import HOST
from .problem import Choice, Problem

_GAP, _SOLVES = 0.002, 3
_WORK = 400_000  # Branch-and-bound nodes times variables, for each solve.
_UNITS = 1000  # Time and memory are scaled to about this, for the solver's tolerances.


class Refined(NamedTuple):
    choice: Choice
    bound_seconds: float | None


def refine(problem: Problem, room_bytes: int, start: Choice) -> Refined:
    """Return a choice that fits and is no slower than `start`, which must fit."""
    program = _Program(problem)
    memory = problem.memory(start if start.any() else problem.whole)
    factor = problem.runs * memory.held_bytes / max(memory.live_bytes, 1)
    best, bound, capacity = start, None, float(room_bytes)
    for attempt in range(_SOLVES):
        choice, proven = program.solve(capacity, factor, best)
        bound = bound if attempt else proven
        if choice is None or problem.seconds(choice) >= problem.seconds(best):
            break
        memory = problem.memory(choice)
        if memory.total_bytes <= room_bytes:
            best = choice
            break
        capacity -= (memory.total_bytes - room_bytes) * (attempt + 1)
    return Refined(best, None if bound is None else min(bound, problem.seconds(best)))


class _Program:
    """Variables: one for each group, one for "any of these" or "all of these" groups, and the peak."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._costs: list[float] = (-problem.saved_seconds).tolist()
        self._made: dict[tuple[bool, tuple[int, ...]], int] = {}
        for link in problem.links:
            if link.on_host or len(link.groups) > 1:
                self._costs[self._variable(True, link.groups)] += link.seconds
                if not link.on_host:
                    self._costs[self._variable(False, link.groups)] -= link.seconds
        self._weights = {self._variable(True, groups): size for groups, size in problem.weights.items()}
        self._steps = self._crowded_steps()

    def _variable(self, any_of: bool, groups: tuple[int, ...]) -> int:
        if len(groups) == 1:
            return groups[0]
        if (any_of, groups) not in self._made:
            self._made[any_of, groups] = len(self._costs)
            self._costs.append(0.0)
        return self._made[any_of, groups]

    def _crowded_steps(self) -> list[dict[int, int]]:
        """Return the live bytes by variable, at each step where a buffer ends and another has begun since the last."""
        problem, flows = self._problem, self._problem.flows
        order = problem.schedule(problem.whole).order
        step = {node: position for position, node in enumerate(order)}
        lives = []
        for link in problem.links:
            flow = link.flow
            uses = [step[node] for node in (flow.maker, *flow.readers, *flow.host_readers) if node != HOST]
            first, last = 0 if flow.maker == HOST else min(uses), max(uses)
            last = len(order) if flow.is_output or flow.maker == HOST else last
            # A view takes its input's memory, so it is counted only after its own step.
            first += flow.view_of is not None and first < last
            lives.append((first, last, self._variable(True, link.groups), flow.tensor.size_bytes))
        for node, sizes in enumerate(flows.workspaces):
            if sizes and problem.group_of[node] >= 0:
                lives.append((step[node], step[node], int(problem.group_of[node]), sum(size for size, _ in sizes)))
        least = max((life[3] for life in lives), default=0) / 2000
        lives = [life for life in lives if life[3] > least]
        events = sorted((life[ends], ends, *life[2:]) for life in lives for ends in (0, 1))
        live: dict[int, int] = {}
        steps, grew = [], False
        for _, ends, variable, size in events:
            if ends and grew:
                steps.append(dict(live))
            grew = not ends
            live[variable] = live.get(variable, 0) + (-size if ends else size)
            if not live[variable]:
                del live[variable]
        return steps

    def solve(self, capacity: float, factor: float, start: Choice) -> tuple[Choice | None, float | None]:
        problem, peak = self._problem, len(self._costs)
        per_byte, per_second = _UNITS / max(capacity, 1.0), _UNITS / max(problem.seconds(start), 1e-9)
        rows: list[dict[int, float]] = []  # Each row's sum is at most 0, but for the last.
        for (any_of, groups), variable in self._made.items():
            sign = 1.0 if any_of else -1.0
            rows += [{group: sign, variable: -sign} for group in groups]
        rows += [{key: size * factor * per_byte for key, size in live.items()} | {peak: -1.0} for live in self._steps]
        rows.append({variable: size * per_byte for variable, size in self._weights.items()} | {peak: 1.0})
        entries = [(row, column, value) for row, found in enumerate(rows) for column, value in found.items()]
        at_row, at_column, values = zip(*entries, strict=True)
        matrix = sparse.csc_array((values, (at_row, at_column)), shape=(len(rows), peak + 1))
        extra = peak - problem.size
        alone = problem.own_weight_bytes + problem.runs * problem.working_bytes <= capacity

        model = highspy.HighsLp()
        model.num_row_, model.num_col_ = matrix.shape
        model.col_cost_, model.offset_ = np.append(self._costs, 0.0) * per_second, problem.cpu_seconds * per_second
        model.col_lower_ = np.concatenate([problem.least, np.zeros(extra + 1)])
        model.col_upper_ = np.concatenate([alone | problem.least, np.ones(extra), [_UNITS]])
        model.row_lower_ = np.full(len(rows), -highspy.kHighsInf)
        model.row_upper_ = np.append(np.zeros(len(rows) - 1), _UNITS)
        model.a_matrix_.start_, model.a_matrix_.index_, model.a_matrix_.value_ = (
            matrix.indptr,
            matrix.indices,
            matrix.data,
        )
        kinds = highspy.HighsVarType
        model.integrality_ = [kinds.kInteger] * problem.size + [kinds.kContinuous] * (extra + 1)

        solver = _solver(model)
        solver.setSolution(problem.size, np.arange(problem.size, dtype=np.int32), start.astype(float))
        solver.run()
        found, bound = solver.getSolution(), solver.getInfo().mip_dual_bound / per_second
        choice = np.array(found.col_value[: problem.size]) > 0.5 if found.value_valid else None
        return choice, max(bound, 0.0) if np.isfinite(bound) else None


def _solver(model: Any) -> Any:
    solver = highspy.Highs()
    options = {"output_flag": False, "mip_rel_gap": _GAP, "mip_max_nodes": max(1, _WORK // model.num_col_)}
    for option in options.items():
        solver.setOptionValue(*option)
    solver.passModel(model)
    return solver
