"""Which mode a node runs in. Pure."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, cast, get_args

from .model import PREFIX, Mode

MODE_LABEL = f"{PREFIX}mode"
RETURN_SECONDS = 300


class Choice(NamedTuple):
    mode: Mode  # never `auto`
    reason: str
    warning: bool = False


def other_resources(capacity: Mapping[str, int], kubelet_age_seconds: float, *, granting: bool) -> set[str]:
    """Return the resources in the Node's capacity that another plugin still offers, or may be about to offer again.

    Capacity outlasts a plugin by five minutes, which covers its restarts. But a starting kubelet sets it to 0, and a
    name at 0 stays for ever: so that counts for as long, unless our own grants show that the node was handed over.
    """
    may_return = kubelet_age_seconds < RETURN_SECONDS and not granting
    return {resource for resource, count in capacity.items() if count or may_return}


def choose_mode(setting: Mode, labels: Mapping[str, str], other_plugins: Collection[str]) -> Choice:
    """`other_plugins` names whatever else hands out the node's GPUs."""
    wanted = labels.get(MODE_LABEL, setting)
    source = f"the node's label {MODE_LABEL}" if MODE_LABEL in labels else "the settings"
    if wanted not in get_args(Mode):
        return Choice("observe", f"{source} is {wanted!r}: set it to one of {', '.join(get_args(Mode))}", warning=True)
    others = ", ".join(sorted(other_plugins))
    if wanted == "auto" and others:
        return Choice(
            "observe", f"another plugin hands out this node's GPUs as {others}, and two would book them twice"
        )
    if wanted == "auto":
        return Choice("device-plugin", "no other plugin hands out this node's GPUs")
    if others and wanted != "observe":
        reason = f"set by {source}, but another plugin offers the same GPUs as {others}: turn it off on this node"
        return Choice(cast(Mode, wanted), reason, warning=True)
    return Choice(cast(Mode, wanted), f"set by {source}")
