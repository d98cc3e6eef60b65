"""Make ONNX Runtime follow a plan, and see whether it did. Nothing is written to disk."""

from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import EncodeError

from .._costs.providers import find_provider
from .._errors import InputError
from .._graph.source import ModelSource, read_model
from .._graph.walk import all_nodes
from .._providers.kernels import CPU_PROVIDER, assignment
from .result import CPU, GPU, SHAPE_ARITHMETIC, Plan

_ANNOTATION = "layer_ann"


@dataclass(frozen=True)
class PreparedModel:
    """What to give `onnxruntime.InferenceSession`."""

    model: str | bytes
    config: dict[str, str] = field(default_factory=dict)  # Session config entries.
    provider_options: dict[str, str] = field(default_factory=dict)


def prepare(source: ModelSource, plan: Plan | None) -> PreparedModel:
    """Mark each node with its side, keeping the model's free dimensions. One that needs no marks is left alone."""
    model = read_model(source)
    untouched = model.source if isinstance(model.source, bytes) else str(model.source)
    if plan is not None:
        plan.check_model(model)
    if plan is None or not plan.uses_gpu:
        return PreparedModel(untouched)
    provider = find_provider(plan.provider)
    config = {"session.record_ep_graph_assignment_info": "1", **provider.config}
    if not _kept_off_gpu(plan):
        return PreparedModel(untouched, config, dict(provider.options))
    proto, external = model.with_weights()
    for outer in proto.graph.node:
        side = "g" if plan.placement[outer.name] == GPU else "c"
        for node in all_nodes([outer]):
            others = [(entry.key, entry.value) for entry in node.metadata_props if entry.key != _ANNOTATION]
            del node.metadata_props[:]
            for key, value in [*others, (_ANNOTATION, side)]:
                node.metadata_props.add(key=key, value=value)
    config |= external | {"session.layer_assignment_settings": f"{provider.name}(=g);{CPU_PROVIDER}(=c)"}
    try:
        return PreparedModel(proto.SerializeToString(), config, dict(provider.options))
    except EncodeError:
        raise InputError(f"{model.label} is too near 2 GiB to be annotated: save it with external data") from None


def misplaced(plan: Plan, session: Any) -> list[str]:
    """Return the nodes that the plan keeps off the GPU and that ONNX Runtime put there.

    Its optimisers remove and rename some nodes, so one that it does not list is not held against it, unless it lists
    none of them.
    """
    if not plan.uses_gpu:
        return []
    expected, (on_cpu, elsewhere) = _kept_off_gpu(plan), assignment(session)
    if not elsewhere and not any(name.startswith(tuple(expected)) for name in on_cpu):
        return expected
    return [name for name in expected if name in elsewhere]


def _kept_off_gpu(plan: Plan) -> list[str]:
    return [n.name for n in plan.nodes if n.device == CPU and not n.folded and n.reason != SHAPE_ARITHMETIC]
