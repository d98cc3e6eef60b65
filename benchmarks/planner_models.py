"""Generated models for the planner's own cost."""

import os
from pathlib import Path

import onnx
from onnx import TensorProto, helper

_WIDTH, _HIDDEN = 4096, 16384


def write_huge_model(folder: Path, layers: int) -> Path:
    """Write residual feed-forward layers of 512 MiB each. The data file is sparse, so it takes no disk."""
    nodes, weights, offset = [], [], 0
    for layer in range(layers):
        for name, shape in ((f"up{layer}", (_WIDTH, _HIDDEN)), (f"down{layer}", (_HIDDEN, _WIDTH))):
            weights.append(TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location="EXTERNAL"))
            for key, value in {"location": "huge.bin", "offset": offset, "length": 4 * _WIDTH * _HIDDEN}.items():
                weights[-1].external_data.add(key=key, value=str(value))
            offset += 4 * _WIDTH * _HIDDEN
        nodes += [
            helper.make_node("MatMul", [f"x{layer}", f"up{layer}"], [f"wide{layer}"]),
            helper.make_node("Relu", [f"wide{layer}"], [f"active{layer}"]),
            helper.make_node("MatMul", [f"active{layer}", f"down{layer}"], [f"narrow{layer}"]),
            helper.make_node("Add", [f"narrow{layer}", f"x{layer}"], [f"x{layer + 1}"]),
        ]
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["tokens", _WIDTH]) for at in (0, layers))
    graph = helper.make_graph(nodes, "huge", [first], [last], weights)
    model = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", 17)], graph=graph)
    (folder / "huge.bin").touch()
    os.truncate(folder / "huge.bin", offset)
    (folder / "huge.onnx").write_bytes(model.SerializeToString())
    return folder / "huge.onnx"
