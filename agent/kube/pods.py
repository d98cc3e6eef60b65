"""Reduces a Pod object to what attribution and the release of grants need."""

from kubernetes.utils import parse_quantity

from ..model import OTHER_PREFIX, PREFIX, Pod
from .client import Json


def keep_pod(item: Json) -> Pod:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    init = spec.get("initContainers", [])
    limits = {}
    for container in (*init, *spec["containers"]):
        asked = container.get("resources", {}).get("limits", {})
        if gpus := {key: int(parse_quantity(n)) for key, n in asked.items() if key.startswith((PREFIX, OTHER_PREFIX))}:
            limits[container["name"]] = gpus
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        cgroup_uid=_static_hash(metadata) or metadata["uid"],
        finished=status.get("phase") in ("Succeeded", "Failed"),
        container_names={
            entry["containerID"].rpartition("://")[2]: entry["name"]
            for kind in ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
            for entry in status.get(kind, ())
            if entry.get("containerID")
        },
        limits=limits,
        init_containers=frozenset(entry["name"] for entry in init if entry.get("restartPolicy") != "Always"),
    )


def _static_hash(metadata: Json) -> str | None:
    """Return the hash in a static pod's cgroup. Any pod may carry the annotation, but a uid never looks like a hash."""
    text: str = metadata.get("annotations", {}).get("kubernetes.io/config.hash", "")
    return text if text.isalnum() else None
