"""The real CUDA provider's arena at its cap, on the stand-in CUDA runtime."""

import json
import os
import platform
import subprocess
import sys

import pytest

from benchmarks import gpu_models
from harness import cuda_provider
from harness.tools import ROOT
from vrambudget._sizes import MIB

SCRIPT = """
import json, sys, numpy, vrambudget
from harness.cuda_provider import peak_bytes

def load(**keywords):
    return vrambudget.InferenceSession(sys.argv[1], providers=["cuda"], budget="130MiB", overhead="100MiB", **keywords)

def run(session, *shape):
    try:
        return session.run(None, {"input_ids": numpy.ones(shape, "int64")})[0].shape
    except vrambudget.BudgetError as error:
        return str(error)

session = load()
results = [run(session, 8, 512), run(session, 1, 8)]
del session
session = load(replan=True)
results += [run(session, 8, 512), session.plan.is_split, session.plan.uses_gpu]
print(json.dumps([*results, peak_bytes()]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stand-in CUDA runtime is for x86-64")
def test_an_unplanned_model_stops_at_the_cap_and_can_be_planned_from_that_input(tmp_path):
    model = gpu_models.encoder(tmp_path / "model.onnx", layers=2, width=128, vocabulary=50000)
    env = os.environ | cuda_provider.provider_env(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, model], env=env, cwd=ROOT, text=True)
    refused, small, large, is_split, uses_gpu, peak_bytes = json.loads(output.splitlines()[-1])
    assert "Available memory of" in refused and "give shapes=" in refused
    assert (small, large, is_split, uses_gpu) == ([1, 8, 128], [8, 512, 128], True, True)
    assert 24 * MIB < peak_bytes <= 30 * MIB
