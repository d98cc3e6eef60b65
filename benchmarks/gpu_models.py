"""Generated models with seeded weights, for machines with no network."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Feeds = dict[str, Any]


class _Graph:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def weight(self, *shape: int, fan_in: int) -> str:
        name = f"weight{len(self.weights)}"
        values = self.random.standard_normal(shape, np.float32) * np.float32(fan_in**-0.5)
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def save(self, path: Path, source: onnx.ValueInfoProto, result_dims: list[int | str]) -> Path:
        self.nodes[-1].output[0] = "output"
        result = helper.make_tensor_value_info("output", TensorProto.FLOAT, result_dims)
        graph = helper.make_graph(self.nodes, path.stem, [source], [result])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
        model.graph.initializer.extend(self.weights)
        too_large = sum(weight.ByteSize() for weight in self.weights) >= onnx.checker.MAXIMUM_PROTOBUF
        onnx.save(model, path, save_as_external_data=too_large, location=f"{path.stem}.bin")
        return path


def encoder(path: Path, *, layers: int, width: int, vocabulary: int, seed: int = 0) -> Path:
    """An embedding table and residual feed-forward layers. `input_ids` is `[batch_size, sequence_length]`."""
    graph = _Graph(seed)
    states = graph.node("Gather", graph.weight(vocabulary, width, fan_in=1), "input_ids")
    for _ in range(layers):
        wide = graph.node("Relu", graph.node("MatMul", states, graph.weight(width, 4 * width, fan_in=width)))
        narrow = graph.node("MatMul", wide, graph.weight(4 * width, width, fan_in=4 * width))
        states = graph.node("Tanh", graph.node("Add", states, narrow))
    dims: list[int | str] = ["batch_size", "sequence_length"]
    return graph.save(path, helper.make_tensor_value_info("input_ids", TensorProto.INT64, dims), [*dims, width])


def convnet(path: Path, *, layers: int, channels: int, side: int) -> Path:
    """3x3 convolutions, which need workspace. `pixels` is `[batch_size, 3, side, side]`."""
    graph = _Graph(0)
    states, depth = "pixels", 3
    for _ in range(layers):
        kernel = graph.weight(channels, depth, 3, 3, fan_in=9 * depth)
        states, depth = graph.node("Tanh", graph.node("Conv", states, kernel, pads=[1] * 4)), channels
    graph.node("GlobalAveragePool", states)
    source = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch_size", 3, side, side])
    return graph.save(path, source, ["batch_size", channels, 1, 1])


def feeds_for(name: str, shape: tuple[int, ...]) -> Feeds:
    """Seeded values for either model's input."""
    random = np.random.default_rng(shape)
    return {name: random.integers(0, 100, shape) if name == "input_ids" else random.standard_normal(shape, np.float32)}
