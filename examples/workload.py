"""A workload as it runs in a pod: it reads its grant, fits a model inside it, and checks the outputs."""

import sys
from collections import Counter

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import vrambudget

MODEL = "Xenova/all-MiniLM-L6-v2"
SHAPE = (2, 32)
TOLERANCE = 1e-4


def mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"


def describe(plan: vrambudget.Plan) -> str:
    on_gpu = sum(device != "cpu" for device in plan.placement.values())
    return (
        f"{on_gpu} of {len(plan.placement)} nodes on the GPU, an estimated peak of {mib(plan.gpu_peak_bytes)}; "
        f"the whole model needs {mib(plan.whole_model_bytes)}"
    )


def main() -> None:
    budget = vrambudget.current_budget()
    print(f"Budget: {mib(budget.bytes)}, source: {budget.source}")

    path = hf_hub_download(MODEL, "onnx/model.onnx")
    feeds = {
        "input_ids": np.random.default_rng(0).integers(1000, 30000, SHAPE),
        "attention_mask": np.ones(SHAPE, np.int64),
        "token_type_ids": np.zeros(SHAPE, np.int64),
    }
    shapes = dict.fromkeys(feeds, SHAPE)
    session = vrambudget.InferenceSession(path, shapes=shapes)
    if any(device != "cpu" for device in session.plan.placement.values()):
        print(f"Plan for {MODEL}: {describe(session.plan)}")
    else:
        print("No GPU provider works here, so all of it runs on the CPU.")
        print(
            f"Plan for CUDA, less its context (not run): {describe(vrambudget.plan(path, shapes=shapes, overhead=0))}"
        )

    outputs = session.run(None, feeds)
    groups = session.get_provider_graph_assignment_info()
    for provider, count in sorted(Counter(group.ep_name for group in groups for _ in group.get_nodes()).items()):
        print(f"ONNX Runtime ran {count} nodes on {provider}")

    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
    difference = max(float(np.abs(ours - plain).max()) for ours, plain in zip(outputs, expected, strict=True))
    if not difference <= TOLERANCE:
        sys.exit(f"The outputs differ from plain ONNX Runtime's by {difference:.1e}")
    print(f"The outputs match plain ONNX Runtime's: the largest difference is {difference:.1e}")


if __name__ == "__main__":
    main()
