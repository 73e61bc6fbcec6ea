"""The script for a Triton kernel that is wrong with one of its autotuner's configs."""

from .base import ProbeScript


def other_configs(repro: ProbeScript) -> None:
    output, offset = repro.output, repro.script.failure.setup["offset"]
    assert output is not None
    repro.begin(has_backward=output.is_gradient)
    results = "backward(inputs, call(inputs), upstream)" if output.is_gradient else "call(inputs)"
    repro.add(
        "inputs = place(t)", f"with harness.interpret_triton(config_offset={offset}):", f"    results = {results}"
    )
    repro.assert_element(f"results[{output.path!r}]")
