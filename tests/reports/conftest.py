"""A report with every kind of result, and a browser to open it in."""

import shutil

import pytest
import torch
from support import made_once, truncated
from torch.nn import functional as F

import harness
from harness.reports import files
from harness.results.run import Environment, Run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def one_bad_head(x):
    out = x.tanh()
    out[:, 2] *= 1.05
    return out


def rounds_twice(x):
    return x.exp() * 3


def raises_if_long(x):
    assert len(x) < 100
    return x.exp()


def cases():
    """Each with its dtypes and devices."""
    vector = {"inputs": {"x": ["N"]}, "layouts": "contiguous", "backward": False}
    heads = {"reference": torch.tanh, **vector, "inputs": {"x": [2, 4, 9, 8]}}
    linear = {"inputs": {"x": ["B", "K"], "w": [3, "K"], "b": [3]}, "layouts": "contiguous"}
    exp = {"reference": torch.exp, **vector}
    in_both = {
        "linear": {"op": "torch.nn.functional.linear", **linear},
        "wrong": {"op": lambda x: x.tanh() * 1.05, "reference": torch.tanh, "inputs": {"x": ["N"]}},
        "absent": {"op": torch.abs, "requires": "no_such_module", **vector},
        "sgd": {"optimizer": torch.optim.SGD, "reference": "sgd", "intermediates": "low", "steps": 4},
    }
    in_bf16 = {
        "layer_norm": {"op": lambda x: F.layer_norm(x, x.shape), **vector},
        "head": {"op": one_bad_head, **heads},
        "accepted": {"op": one_bad_head, "known": [{"reason": "it is so"}], **heads},
        "twice": {"op": rounds_twice, "reference": lambda x: x.double().exp() * 3, "intermediates": "fp32", **vector},
        "biased": {"op": lambda x: truncated(x.double().exp(), x.dtype), "intermediates": "low", **exp},
        "infinite": {"op": lambda x: x.exp() / (x < 0.5), **exp},
        "strict": {"op": lambda x: x.exp(), "tolerance": {"rtol": 1e-4}, **exp},
        "lenient": {"op": lambda x: x.exp() * 1.05, "tolerance": {"rtol": 0.1}, **exp},
        "vague": {"op": lambda x: x.exp(), "tolerance": {"atol": 1000}, **exp},
        "raises": {"op": raises_if_long, **exp},
    }
    for name, keys in in_both.items():
        yield harness.Case(name=name, **keys), "bf16,fp32", "cpu"
    for name, keys in in_bf16.items():
        yield harness.Case(name=name, **keys), "bf16", "cpu"
    # torch's lazy device stands for a GPU, and no machine has an IPU.
    yield harness.Case(name="moved", op=lambda x: x * (2 if x.is_cpu else 2.1), **vector), "fp32", "lazy,ipu"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    def make(out):
        results = []
        for case, dtypes, devices in cases():
            results += harness.run(case, dtype=dtypes, device=devices, depth="quick", isolate=False)
        results = [one.model_copy(update={"replay": f"harness run -k '{one.id}'"}) for one in results]
        environment = Environment(torch="2.13.0", devices={"cpu": "a CPU", "lazy": "a GPU"}, depth="quick")
        files.write_reports(Run(started="2026-03-04T05:06:07+00:00", environment=environment, results=results), out)

    return made_once(tmp_path_factory, "page", make)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def opened(browser):
    """Opens a file. The page must raise no error, and ask for nothing else."""
    trouble, context = [], browser.new_context(offline=True)

    def open_file(path, width=1280, after=""):
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 800})
        for event in ("pageerror", "console", "dialog"):
            tab.on(event, lambda message: trouble.append(message))
        tab.on("request", lambda request: request.url.startswith((path.as_uri(), "blob:")) or trouble.append(request))
        tab.goto(path.as_uri() + after)
        return tab

    yield open_file
    context.close()
    assert trouble == []
