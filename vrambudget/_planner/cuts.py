"""The quick search: put a price on each byte of weights, solve for that price as a minimum cut, and bisect on it."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from .problem import Choice, Problem

_UNCUT = 2**29  # SciPy's flows are 32-bit integers.
_PRICE_STEPS, _LIMIT_RATIO, _MOST_LIMITS = 9, 1.4, 6


class Network:
    """The source's side of a cut is the GPU, and its cost is the time plus the price of the weights on the GPU."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._source, self._sink = problem.size, problem.size + 1
        self._count = problem.size + 2
        self._edges: list[tuple[int, int, float, int]] = []  # From, to, seconds and bytes.
        for link in problem.links:
            if len(link.groups) == 2 and not link.on_host:
                self._edges += [(*link.groups, link.seconds, 0), (link.groups[1], link.groups[0], link.seconds, 0)]
            elif link.on_host or len(link.groups) > 1:
                self._charge_if_any(link.groups, link.seconds, 0)
                if not link.on_host:  # And charge again unless all are on the GPU: a constant more than one copy.
                    self._edges.append((self._source, self._count, link.seconds, 0))
                    self._edges += [(self._count, group, math.inf, 0) for group in link.groups]
                    self._count += 1
        for groups, size in problem.weights.items():
            self._charge_if_any(groups, 0.0, size)
        for group, saved in enumerate(problem.saved_seconds.tolist()):
            self._edges.append((self._source, group, saved, 0) if saved > 0 else (group, self._sink, -saved, 0))
        columns = np.array(self._edges).reshape(-1, 4).T
        self._tails, self._heads = columns[:2].astype(np.int32)
        self._seconds, self._bytes = columns[2:]
        self._scale = _UNCUT / 2 / max(self._seconds[np.isfinite(self._seconds)].sum(), 1e-9)

    def _charge_if_any(self, groups: tuple[int, ...], seconds: float, size: int) -> None:
        if len(groups) > 1:
            self._edges += [(group, self._count, math.inf, 0) for group in groups]
            groups, self._count = (self._count,), self._count + 1
        self._edges.append((groups[0], self._sink, seconds, size))

    def cut(self, price: float, kept: Choice, allowed: Choice) -> Choice:
        """Return the cheapest choice that has all of `kept` on the GPU, and nothing else outside `allowed`."""
        # A settled group is merged into the source or the sink.
        vertex = np.arange(self._count, dtype=np.int32)
        vertex[np.flatnonzero(~allowed)] = self._sink
        vertex[np.flatnonzero(kept)] = self._source
        tails, heads = vertex[self._tails], vertex[self._heads]
        used = (tails != heads) & (tails != self._sink) & (heads != self._source)
        capacity = np.minimum((self._seconds + price * self._bytes)[used] * self._scale, _UNCUT)
        graph = sparse.csr_array((capacity, (tails[used], heads[used])), shape=(self._count, self._count))
        graph.data = np.minimum(graph.data, _UNCUT).round().astype(np.int32)
        spare = graph - csgraph.maximum_flow(graph, self._source, self._sink).flow
        spare.eliminate_zeros()
        reached = np.zeros(self._count, bool)
        reached[csgraph.breadth_first_order(spare, self._source, return_predecessors=False)] = True
        return reached[: self._problem.size] | kept


def search(problem: Problem, network: Network, room_bytes: int) -> Choice:
    """Return a fast choice that fits. `problem.least` must fit.

    A price cannot express a peak, so each round bars the groups whose own tensors are above some limit.
    """
    alone = problem.own_weight_bytes + problem.runs * problem.working_bytes <= room_bytes
    best, limit = problem.least, math.inf
    for _ in range(_MOST_LIMITS):
        allowed = alone & (problem.working_bytes <= limit)
        if not allowed.any():
            break
        unlimited = network.cut(0.0, problem.least, allowed)
        if problem.seconds(unlimited) >= problem.seconds(best):
            break  # Lower limits only take choices away.
        best = min(best, _bisect(problem, network, room_bytes, problem.least, unlimited), key=problem.seconds)
        limit = problem.working_bytes[unlimited & ~problem.least].max(initial=0) / _LIMIT_RATIO
    # What is left may hold groups that are a worse bargain than one that did not fit.
    spare = room_bytes - problem.memory(best).total_bytes
    small = (problem.own_weight_bytes <= spare) & (problem.working_bytes <= problem.working_bytes[best].max(initial=0))
    return min(best, _bisect(problem, network, room_bytes, best, network.cut(0.0, best, small)), key=problem.seconds)


def _bisect(problem: Problem, network: Network, room_bytes: int, fitting: Choice, over: Choice) -> Choice:
    """Close in from a choice that fits and a faster one that contains it. A higher price only ever removes groups."""
    if problem.fits(over, room_bytes):
        return over
    for _ in range(_PRICE_STEPS):
        # At this price the two cost the same, so any other choice that the cut finds lies between them.
        added = problem.weight_bytes(over) - problem.weight_bytes(fitting)
        price = max(problem.seconds(fitting) - problem.seconds(over), 0.0) / max(added, 1)
        middle = network.cut(price, fitting, over)
        if np.array_equal(middle, fitting) or np.array_equal(middle, over):
            break
        fitting, over = (middle, over) if problem.fits(middle, room_bytes) else (fitting, middle)
    # Like layers all change sides at one price. Take as many of them as fit, from one end and then the other.
    between = np.flatnonzero(over & ~fitting)
    found = [fitting]
    for ordered in (between, between[::-1]):

        def taking(count: int, ordered: np.ndarray = ordered) -> Choice:
            return network.cut(0.0, fitting, np.isin(np.arange(problem.size), ordered[:count]))

        found.append(_longest(taking, len(ordered), lambda choice: problem.fits(choice, room_bytes), fitting))
    return min(found, key=problem.seconds)


def _longest(taking: Callable[[int], Choice], over: int, fits: Callable[[Choice], bool], best: Choice) -> Choice:
    low, precision = 0, max(1, over // 128)
    while over - low > precision:
        middle = (low + over) // 2
        choice = taking(middle)
        low, over, best = (middle, over, choice) if fits(choice) else (low, middle, best)
    return best
