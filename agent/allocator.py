"""The one lock: under it a grant is fitted, recorded and answered, from the last reading and the live ledger."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from vrambudget._sizes import format_size

from . import budget, fit, inject, units
from .attribution import Attributor, other_plugin_holders
from .cgroups import Cgroup
from .containers import container_uses
from .errors import RefusedError
from .holdings import Holdings
from .ledger import Ledger, new_name
from .model import ClaimRef, Gpu, GpuBudget, Grant, Listing, Mode, Pod, Reading, Snapshot, device_name
from .settings import Settings
from .stats import Stats


class Allocator:
    def __init__(
        self, settings: Settings, ledger: Ledger, stats: Stats, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings = settings
        self._ledger = ledger
        self._stats = stats
        self._clock = clock
        self._lock = threading.RLock()
        self._holdings = Holdings(ledger)
        self._attributor = Attributor()
        self._mode: Mode = "observe"
        self._paused = False
        self._reading: Reading | None = None
        self._loads: dict[str, budget.Load | None] = {}
        self._edits: dict[str, inject.Edits | RefusedError] = {}
        self._snapshot: Snapshot | None = None
        self._listeners: list[Callable[[], None]] = []

    def subscribe(self, listener: Callable[[], None]) -> None:
        """Call `listener` after each change. It runs under the lock, so it may only wake a thread."""
        self._listeners.append(listener)

    # What comes in

    def configure(self, settings: Settings, mode: Mode, paused: bool) -> None:
        with self._lock:
            if (settings, mode, paused) != (self._settings, self._mode, self._paused):
                self._settings, self._mode, self._paused = settings, mode, paused
                self._changed()

    def open_ledger(self) -> None:
        with self._lock:
            if not self._ledger.is_open:
                self._ledger.open()
                self._changed()

    def observe(self, reading: Reading, cgroups: Mapping[int, Cgroup], pods: Collection[Pod] | None) -> None:
        """Take in a reading, with the cgroups of its processes."""
        edits: dict[str, inject.Edits | RefusedError] = {}
        for gpu in reading.gpus:
            try:
                edits[gpu.key] = inject.gpu_edits(gpu, self._settings)
            except RefusedError as error:
                edits[gpu.key] = error
        with self._lock:
            usages = self._attributor.attribute(reading, cgroups, pods, self._holdings.listing, self.grants())
            grants, now = self._grants_by_gpu(), reading.monotonic_seconds
            self._loads = {
                gpu.key: budget.measure(
                    gpu, usages[gpu.key], grants[gpu.key], self._loads.get(gpu.key), now, self._settings
                )
                for gpu in reading.gpus
            }
            self._reading, self._edits = reading, edits
            self._changed()

    def reconcile(
        self,
        listing: Listing | None,
        kubelet_started_seconds: float,
        pods: Collection[Pod] | None,
        *,
        has_api: bool,
        offered: Mapping[str, frozenset[str]] | None = None,
    ) -> None:
        """Take in what the kubelet lists, or None if it did not answer."""
        with self._lock:
            if self._holdings.update(listing, self._clock(), kubelet_started_seconds, pods, has_api, offered or {}):
                self._changed()

    def tick(self) -> None:
        """Notice what changes with time alone: a reading that has grown stale, a ledger that has been repaired."""
        with self._lock:
            if self._ledger.retry() or (self._snapshot and self._snapshot.stale != self._stale()):
                self._changed()

    # What goes out

    def grants(self) -> list[Grant]:
        """Return the live grants."""
        with self._lock:
            return [grant for grant in self._ledger.grants.values() if not grant.released]

    def resources(self) -> set[str]:
        """Return the resource names under which memory is still held."""
        with self._lock:
            return {grant.resource for grant in self.grants() if grant.resource} | set(self._holdings.orphans)

    def awaits_holders(self) -> bool:
        """Whether a live grant is yet to be listed by the kubelet."""
        return any(not grant.listed for grant in self.grants())

    def listed_claims(self) -> set[tuple[str, str]]:
        """Return the namespace and name of each claim that the kubelet lists."""
        holdings = self._holdings.listing.holdings
        return {(holding.ref.namespace, name) for holding in holdings for name, _ in holding.claims}

    def ledger_problems(self) -> list[str]:
        with self._lock:
            problems = [damage.message for damage in self._ledger.damaged.values()]
            if self._holdings.orphans:
                problems.append(
                    f"pods hold memory of which {self._ledger.directory} has no record: "
                    "it is kept free on every GPU until they end"
                )
            return [*problems, *filter(None, [self._ledger.write_error])]

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._snapshot is None or self._snapshot.stale != self._stale():
                self._snapshot = self._take_snapshot()
            return self._snapshot

    def offer(self, resource: str) -> fit.Offer:
        with self._lock:
            unit = units.unit_of(resource) or self._settings.unit
            grants = [grant for grant in self._ledger.grants.values() if grant.resource == resource]
            live = self._holdings.orphans.get(resource, frozenset()).union(*(g.ids for g in grants if not g.released))
            if not self._offers(resource):
                return fit.Offer(live=live)
            budgets = self.snapshot().budgets
            return fit.Offer(
                physical=sum((entry.gpu.total_bytes or 0) // unit for entry in budgets if entry.gpu.eligible),
                live=live,
                released=frozenset().union(*(grant.ids for grant in grants if grant.released)),
                # The scheduler reuses an ended pod's share at once. Withdrawing it until the next reading would make
                # the kubelet fail the replacement without asking us.
                free=fit.largest_hole(budgets, soon=True) // unit,
            )

    def claimable(self) -> list[tuple[Gpu, int]]:
        """Return each GPU that takes claims, with the bytes that all its claims together may have."""
        with self._lock:
            if self._mode != "dra":
                return []
            grants = self._grants_by_gpu()
            claimable = []
            for entry in self.snapshot().budgets:
                if not entry.blocked:
                    room = fit.hole(entry, soon=True) or (entry.capacity_bytes or 0) - entry.granted_bytes
                    claimed = budget.charge(grant for grant in grants[entry.gpu.key] if grant.claim)
                    claimable.append((entry.gpu, max(0, room + claimed)))
            return claimable

    # Device plugin

    def place_ids(self, resource: str, ids: frozenset[str]) -> fit.Placement:
        """Return where `ids` would go, or raise RefusedError."""
        with self._lock:
            unit = units.unit_of(resource) or self._settings.unit
            budgets = self._budgets() if self._offers(resource) else ()
            reusable = self._holdings.reusable(resource, ids)
            if placement := fit.place(budgets, ids, unit, reusable):
                return placement
            if not self._offers(resource):
                asked = format_size(len(ids) * unit)
                raise RefusedError("not_offered", f"asked for {asked} as {resource}, which this node no longer offers")
            raise _refusal(len(ids) * unit, budgets, soon=bool(fit.place(budgets, ids, unit, reusable, soon=True)))

    def grant_ids(self, resource: str, ids: frozenset[str]) -> inject.Edits:
        """Grant one container's ids on the tightest GPU, and record that before returning."""
        with self._lock:
            placement = self.place_ids(resource, ids)
            grant = self._new_grant(placement.budget.gpu, len(ids) * (units.unit_of(resource) or self._settings.unit))
            grant = replace(grant, resource=resource, ids=ids, group=placement.group or grant.name)
            self._holdings.forget_released(resource, ids)
            self._record(grant, "device-plugin")
            return self.edits(grant)

    # DRA

    def claim_grants(self, uid: str) -> list[Grant]:
        return [grant for grant in self.grants() if grant.claim and grant.claim.uid == uid]

    def grant_claim(self, claim: ClaimRef, shares: Sequence[tuple[str, str, int]]) -> list[Grant]:
        """Grant each of a claim's shares (device name, share id, bytes), or none. Those already granted stay."""
        with self._lock:
            made = {(device_name(grant.gpu_uuid), grant.share_id): grant for grant in self.claim_grants(claim.uid)}
            wanted = [share for share in shares if share[:2] not in made]
            budgets = {device_name(entry.gpu.key): entry for entry in self._budgets()}
            for device in {share[0] for share in wanted}:
                size = sum(share[2] for share in wanted if share[0] == device)
                if self._mode != "dra" or device not in budgets:
                    raise RefusedError(
                        "not_offered", f"asked for {format_size(size)} on {device}, which is not offered"
                    )
                if fit.hole(budgets[device]) < size:
                    raise _refusal(size, [budgets[device]], soon=fit.hole(budgets[device], soon=True) >= size)
            for device, share_id, size in wanted:
                grant = replace(self._new_grant(budgets[device].gpu, size), claim=claim, share_id=share_id)
                self._record(grant, "dra")
                made[device, share_id] = grant
            return [made[share[:2]] for share in shares]

    def release_claim(self, uid: str) -> None:
        with self._lock:
            for grant in self.claim_grants(uid):
                self._holdings.end(grant, self._clock())
                self._changed()

    def edits(self, grant: Grant) -> inject.Edits:
        """Return what the holder of `grant` is given, or raise RefusedError."""
        with self._lock:
            gpu_part = self._edits.get(grant.gpu_uuid)
            if not isinstance(gpu_part, inject.Edits):
                raise RefusedError("inject", f"cannot pass on {grant.gpu_uuid}: {gpu_part or 'it is not found now'}")
            total = next(gpu.total_bytes for gpu in self._gpus() if gpu.key == grant.gpu_uuid)
            return inject.grant_edits(gpu_part, grant, total, self._ledger.path(grant.name))

    # Under the lock

    def _new_grant(self, gpu: Gpu, size_bytes: int) -> Grant:
        return Grant(
            name=new_name(gpu.key),
            gpu_uuid=gpu.key,
            size_bytes=size_bytes,
            pci_bus_id=gpu.pci_bus_id,
            compute_capability=str(gpu.compute_capability) if gpu.compute_capability else None,
            serial=1 + max((grant.serial for grant in self._ledger.grants.values()), default=0),
        )

    def _record(self, grant: Grant, mode: Mode) -> None:
        try:
            self._ledger.add(grant)
        except OSError as error:
            message = f"asked for {format_size(grant.size_bytes)}, but the agent {self._ledger.write_error}"
            raise RefusedError("ledger", message) from error
        finally:
            self._changed()
        self._stats.add("grants", mode)

    def _changed(self) -> None:
        self._snapshot = None
        for listener in self._listeners:
            listener()

    def _offers(self, resource: str) -> bool:
        return self._mode == "device-plugin" and resource == units.resource_name(self._settings.unit)

    def _gpus(self) -> tuple[Gpu, ...]:
        return self._reading.gpus if self._reading else ()

    def _stale(self) -> bool:
        if self._reading is None or self._paused:
            return True
        return self._clock() - self._reading.monotonic_seconds > self._settings.stale_after_seconds

    def _grants_by_gpu(self) -> dict[str, list[Grant]]:
        grants = defaultdict(list)
        for grant in self.grants():
            grants[grant.gpu_uuid].append(grant)
        return grants

    def _budgets(self) -> tuple[GpuBudget, ...]:
        grants = self._grants_by_gpu()
        held = other_plugin_holders(self._gpus(), self._holdings.listing)
        return tuple(
            budget.budget(
                gpu,
                self._loads[gpu.key],
                grants[gpu.key],
                self._settings,
                blocked=self._blocked(gpu, held=gpu.key in held),
                unplaced_bytes=self._holdings.orphan_bytes,
                just_released=self._holdings.just_released,
            )
            for gpu in self._gpus()
        )

    def _blocked(self, gpu: Gpu, *, held: bool) -> str | None:
        if self._stale():
            return "the agent is paused" if self._paused else "its last reading is stale"
        if held:
            return "it is held through another plugin"
        for damage in self._ledger.damaged.values():
            if damage.gpu_uuid in (gpu.uuid, None):
                return damage.message
        if self._mode != "observe" and isinstance(error := self._edits[gpu.key], RefusedError):
            return str(error)
        return self._ledger.write_error

    def _take_snapshot(self) -> Snapshot:
        stale, budgets, grants = self._stale(), self._budgets(), self._grants_by_gpu()
        held = other_plugin_holders(self._gpus(), self._holdings.listing)
        rows = []
        for key in dict.fromkeys([*(gpu.key for gpu in self._gpus()), *grants]):
            load = None if stale else self._loads.get(key)
            others = {*held.get(key, ()), *(load.usage.other_plugin if load else ())}
            rows.append(container_uses(key, load, grants[key], others, self._settings.overrun_grace_seconds))
        largest = fit.largest_hole(budgets)
        return Snapshot(
            reading=self._reading,
            budgets=budgets,
            containers=tuple(itertools.chain.from_iterable(rows)),
            mode=self._mode,
            unit_bytes=self._settings.unit,
            largest_grant_bytes=largest - largest % self._settings.unit if self._mode == "device-plugin" else largest,
            stale=stale,
            paused=self._paused,
        )


def _refusal(size_bytes: int, budgets: Sequence[GpuBudget], *, soon: bool) -> RefusedError:
    largest = format_size(fit.largest_hole(budgets))
    message = f"asked for {format_size(size_bytes)} on one GPU, but the largest free space is {largest}"
    if soon:
        return RefusedError("returning", f"{message} until an ended pod's process lets go of its memory")
    eligible = [entry for entry in budgets if entry.gpu.eligible]
    if blocked := next((entry for entry in eligible if entry.blocked), None):
        message += f" (nothing is granted on {blocked.gpu.key}: {blocked.blocked})"
    return RefusedError("unavailable" if all(entry.blocked for entry in eligible) else "no_fit", message)
