"""Measured fit and speed. The checks also run once on the software adapter, which keeps them working."""

import dataclasses

import pytest

from benchmarks import gpu
from benchmarks.gpu_trial import measure
from harness import vulkan
from vrambudget._providers.catalog import is_installed, require_provider


@pytest.fixture(scope="module", params=["cuda", "webgpu"])
def real_workloads(request, real_gpu, tmp_path_factory):
    provider = require_provider(request.param)
    if not is_installed(provider):
        pytest.skip(f"install {provider.install} to test it")
    return gpu.workloads(tmp_path_factory.mktemp("models"), provider.name, stand_in=False)


@pytest.fixture(scope="module")
def stand_in_trial(tmp_path_factory):
    vulkan.counted_env()  # Skips if there is no adapter.
    return gpu.with_budget(gpu.workloads(tmp_path_factory.mktemp("models"), "webgpu", stand_in=True)["encoder"], 50)


def check_split(trial):
    outcome = measure(trial)
    assert gpu.faults(trial, outcome) == []
    assert outcome.gpu_nodes and outcome.cpu_nodes and outcome.peak_bytes, outcome.warnings
    return outcome


@pytest.mark.gpu
def test_a_split_model_runs_on_the_gpu_and_matches_the_cpu(real_workloads):
    check_split(gpu.with_budget(real_workloads["encoder"], 50))


@pytest.mark.gpu
@pytest.mark.parametrize("percent", gpu.PERCENTAGES)
@pytest.mark.parametrize("name", ["encoder", "convnet"])
def test_the_first_plan_fits_and_its_estimate_is_not_under(real_workloads, name, percent):
    trial = gpu.with_budget(real_workloads[name], percent)
    outcome = measure(trial)
    assert gpu.faults(trial, outcome) == []
    assert outcome.peak_bytes <= outcome.planned_bytes


@pytest.mark.gpu
def test_the_split_is_faster_than_onnx_runtimes_rule(real_workloads):
    trial = gpu.with_budget(real_workloads["encoder"], 50)
    if trial.provider != "cuda":
        pytest.skip("only the CUDA provider honours the rule")
    rule = gpu.best_of_the_rule(trial, steps=3)
    assert rule is not None, "no limit made the rule fit"
    assert measure(trial).seconds < rule.seconds


def test_the_checks_pass_on_the_stand_in_and_can_fail(stand_in_trial):
    outcome = check_split(stand_in_trial)
    assert gpu.faults(dataclasses.replace(stand_in_trial, budget_bytes=outcome.peak_bytes - 1), outcome)
    assert gpu.faults(stand_in_trial, dataclasses.replace(outcome, largest_error=float("nan")))


def test_a_rule_that_overshoots_is_not_counted(stand_in_trial):
    # WebGPU ignores the rule's limit, and takes the whole model.
    assert gpu.best_of_the_rule(stand_in_trial, steps=1) is None
