"""Only the calls that the user asks for make Triton tune a kernel."""

from types import SimpleNamespace

import pytest
import torch
from support import randn

import harness
from harness.subjects.autotuning import without_tuning

triton = pytest.importorskip("triton")
QUICKEST = 64


class Kernel:
    """Stands in for one that is compiled for a GPU. It takes no tensor, so the harness does not interpret it."""

    def __init__(self, most_bytes=2**20):
        self.launches, self.trials, self._most_bytes = [], [], most_bytes
        self.fn = lambda x, rows, BLOCK: None

    def run(self, x, rows, BLOCK, **options):
        if BLOCK * x.dtype.itemsize > self._most_bytes:
            raise triton.OutOfResources(BLOCK * x.dtype.itemsize, self._most_bytes, "shared memory")
        self.launches.append((x.dtype, rows, BLOCK))

    def timed(self, call, quantiles):
        call()
        self.trials.append(self.launches.pop())
        return [abs(self.trials[-1][2] - QUICKEST)] * len(quantiles)


def tuner_of(kernel, **keys):
    configs = [triton.Config({"BLOCK": size}) for size in (16, 32, QUICKEST, 128)]
    return triton.runtime.Autotuner(kernel, ["x", "rows"], configs, ["rows"], None, None, do_bench=kernel.timed, **keys)


def launch(tuner, dtype, rows):
    tuner.run(SimpleNamespace(dtype=dtype), rows)


def test_a_check_tunes_only_for_the_callers_dtype_and_shape():
    tuner = tuner_of(kernel := Kernel())

    def op(x):
        launch(tuner, x.dtype, len(x))
        return x.tanh()

    result = harness.check(op, randn(16, 130, dtype=torch.bfloat16), reference=torch.tanh)
    assert (result.status, result.outputs[0].control is not None) == ("passed", True), result
    assert {(torch.float32, 16, QUICKEST), (torch.bfloat16, 32, QUICKEST)} <= set(kernel.launches)
    assert {trial[:2] for trial in kernel.trials} == {(torch.bfloat16, 16)}


def test_the_callers_own_call_is_still_tuned_afterwards():
    tuner = tuner_of(kernel := Kernel())
    with without_tuning():
        launch(tuner, torch.float32, 8)
    launch(tuner, torch.float32, 8)
    assert [block for _, _, block in kernel.launches] == [16, QUICKEST]


def test_a_key_that_has_been_tuned_keeps_its_config():
    tuner = tuner_of(kernel := Kernel(most_bytes=2 * QUICKEST))
    launch(tuner, torch.float32, 8)
    launch(tuner, torch.bfloat16, 8)
    with without_tuning():
        launch(tuner, torch.float32, 8)
    assert [block for _, _, block in kernel.launches] == [32, QUICKEST, 32]


def test_a_config_that_does_not_fit_gives_way_to_another():
    tuner = tuner_of(kernel := Kernel(most_bytes=2 * QUICKEST))
    launch(tuner, torch.bfloat16, 8)
    with without_tuning():
        launch(tuner, torch.float32, 8)
    assert (kernel.launches[-1], tuner.best_config.kwargs) == ((torch.float32, 8, 16), {"BLOCK": QUICKEST})


def test_a_config_that_is_pruned_for_the_new_shape_is_not_taken():
    def prune(configs, arguments, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] <= arguments["rows"]]

    tuner = tuner_of(kernel := Kernel(), prune_configs_by={"early_config_prune": prune})
    launch(tuner, torch.bfloat16, 128)
    with without_tuning():
        launch(tuner, torch.bfloat16, 16)
    assert [block for _, _, block in kernel.launches] == [QUICKEST, 16]
