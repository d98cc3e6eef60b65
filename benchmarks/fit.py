"""Measure that plans fit: `python -m benchmarks.fit [MODEL]... [--only device|arena]`.

Each plan runs on the WebGPU provider, on a software adapter that has just the budget. That proves memory and results,
not speed. All six models take about an hour on two cores.
"""

import argparse
import sys

from harness.models import WORKLOADS, Feeds, Workload
from vrambudget._costs import arenas
from vrambudget._planner import Planner
from vrambudget._sizes import MIB

from . import fit_trials as trials

SHARES = (0.25, 0.5, 0.75, 1.0)
MOST_OVER, MOST_OVER_BYTES, MOST_DIFFERENCE, MOST_LIVE_ERROR = 0.15, 16 * MIB, 1e-4, 0.02


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def on_device(name: str, workload: Workload) -> bool:
    path, largest = workload.path(), workload.feeds(*workload.largest)
    smaller = [workload.feeds(*size) for size in workload.smaller]
    # Small inputs come both before and after the largest, since the order decides what the provider keeps.
    runs = [*smaller[::2], largest, *smaller[1::2], *(smaller[:1] or [largest])]
    planner = Planner(path, sample_inputs=largest, provider="webgpu", open_session=trials.open_on_webgpu)
    expected, all_met = trials.cpu_outputs(path, runs), True
    for share in SHARES:
        plan = planner.plan(int(share * planner.whole_model_bytes))
        trial = trials.run_capped(path, plan, runs, expected)
        over = plan.gpu_peak_bytes - trial.peak_bytes
        fits, same = not trial.refusals and not trial.misplaced, trial.difference <= MOST_DIFFERENCE
        close = 0 <= over <= max(MOST_OVER * trial.peak_bytes, MOST_OVER_BYTES)
        all_met &= fits and same and close
        print(
            f"{name:9}{share:5.0%}{len(runs):5}{plan.budget_bytes / MIB:9.1f}{trial.peak_bytes / MIB:10.1f} "
            f"{verdict(fits):7}{plan.gpu_peak_bytes / MIB:9.1f}{over / max(trial.peak_bytes, 1):+7.1%} "
            f"{verdict(close):7}{trial.difference:11.1e} {verdict(same)}",
            flush=True,
        )
    if not all_met:
        noise = max(map(trials.relative_difference, trials.cpu_outputs(path, runs[:1], False)[0], expected[0]))
        print(f"{name:9}On the CPU alone, turning optimisation off changes the outputs by {noise:.1e}")
    return all_met


def on_arena(name: str, workload: Workload) -> bool:
    path, largest = workload.path(), workload.feeds(*workload.largest)
    buffers = trials.one_device_buffers(Planner(path, sample_inputs=largest).analysis.graph)
    mixed: list[Feeds] = [largest, *(workload.feeds(*size) for size in workload.smaller), largest]
    requested, held = trials.cpu_arena_bytes(path, [largest], False)[0], trials.cpu_arena_bytes(path, mixed, True)[1]
    live, allowed = arenas.exact(buffers), arenas.arena(buffers)
    close = abs(live / requested - 1) <= MOST_LIVE_ERROR
    print(
        f"{name:9}{requested / MIB:10.1f}{live / MIB:10.1f}{live / requested - 1:+7.1%} {verdict(close):7}"
        f"{held / MIB:8.1f}{allowed / MIB:9.1f} {verdict(held <= allowed)}",
        flush=True,
    )
    return close and held <= allowed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(WORKLOADS))
    parser.add_argument("--only", choices=["device", "arena"])
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(WORKLOADS):
        parser.error(f"no model {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    chosen, results = [(name, WORKLOADS[name]) for name in arguments.models or WORKLOADS], []
    if arguments.only != "device":
        print(
            "The CPU's arena, in MiB. Targets: live tensors within 2% of the requested peak; held within the allowance."
        )
        print(f"{'model':9}{'requested':>10}{'computed':>10}{'':15}{'held':>8}{'allowed':>9}")
        results += [on_arena(*pair) for pair in chosen]
    if arguments.only != "arena":
        print(
            "\nWebGPU capped at the budget, in MiB. Targets: no overshoot on the first plan; an estimate that is never"
        )
        print(
            "under and at most 15% or 16 MiB over; outputs within 1e-4 of the CPU's, relative to their size if over 1."
        )
        print(f"{'model':9}{'share':>5}{'runs':>5}{'budget':>9}{'measured':>10}{'estimate':>17}{'difference':>26}")
        results += [on_device(*pair) for pair in chosen]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
