"""The `repro.py` of an optimizer: the steps up to the one that fails."""

from collections.abc import Mapping

from torch import Tensor

from ...checks.optimizer.hyper import Hyper
from ...inputs.scenarios import RESUME_AFTER, Scenario
from ...spec.layouts import layout_of
from ...subjects.optimizer_run import LR_FACTOR
from .op_script import written
from .script import Script


def optimizer_script(script: Script, scenario: Scenario, hyper: Hyper, tensors: Mapping[str, Tensor]) -> str:
    failure, add = script.failure, script.lines.append
    at = failure.sample.get("parameter", 0)
    script.define(tensors)
    _builder(script, scenario, hyper)

    def placed(index: int, name: str, layout: str, role: str) -> str:
        values = scenario.parameters[index].values
        is_guarded = failure.kind == "overwrite" and (failure.output, index) == (role, at)
        return script.laid_out(f"{name}.clone()", values, layout_of(layout, values.shape), guarded=is_guarded)

    params = [placed(i, f"t['param.{i}']", p.layout, "param") for i, p in enumerate(scenario.parameters)]
    add(f"params = [p.requires_grad_() for p in [{', '.join(params)}]]")
    add("optimizers = build(params)")
    is_resume = failure.kind == "resume"
    add(f"for step in range(1, {scenario.steps + 1}):")
    if is_resume:
        script.imports.add("import io")
        add(f"    if step == {RESUME_AFTER + 1}:")
        add("        torch.save(optimizers[0].state_dict(), saved := io.BytesIO())")
        add("        resumed = build(copies := [p.detach().clone().requires_grad_() for p in params])")
        add("        resumed[0].load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))")
    if scenario.lr_change is not None and hyper.lr is not None:
        is_after_resume = is_resume and scenario.lr_change > RESUME_AFTER
        groups = "optimizers[0].param_groups" + (" + resumed[0].param_groups" if is_after_resume else "")
        add(f"    if step == {scenario.lr_change}:\n        for group in {groups}:")
        add(f"            group[{hyper.lr!r}] *= {LR_FACTOR}")
    add(f"    grads = [t.get(f'grad.{{index}}.{{step}}') for index in range({len(params)})]")
    copies = [placed(i, f"grads[{i}]", p.grad_layout, "grad") for i, p in enumerate(scenario.parameters)]
    add(f"    given = [{', '.join(f'None if grads[{i}] is None else {copy}' for i, copy in enumerate(copies))}]")
    add("    torch.manual_seed(step)")
    if scenario.closure:
        add(
            "    optimizers[0].step(lambda: [setattr(p, 'grad', g) for p, g in zip(params, given)] and torch.zeros(()))"
        )
    else:
        add("    for param, grad in zip(params, given):\n        param.grad = grad")
        add("    optimizers[0].step()")
    if is_resume:
        add(f"    if step > {RESUME_AFTER}:")
        add("        for param, grad in zip(copies, grads):\n            param.grad = grad.clone()")
        add("        torch.manual_seed(step)\n        resumed[0].step()")
        add("torch.testing.assert_close(copies, params, rtol=0, atol=0, equal_nan=True)")
        add("states = [list(run[0].state_dict()['state'].values()) for run in (resumed, optimizers)]")
        add("torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)")
    elif failure.output == "grad":
        add(f"before = grads[{at}]")
        script.assert_right(f"params[{at}].grad", scenario.parameters[at].values)
    elif failure.output is not None:
        name = failure.output.removeprefix("state.")
        add("# What is wanted follows from the optimizer's own parameters and state before the last step.")
        if name == "param":
            add(f"value = params[{at}]")
        else:
            add(f"states = [getattr(optimizer, 'state', {{}}).get(params[{at}], {{}}) for optimizer in optimizers]")
            add(f"value = next((state[{name!r}] for state in states if {name!r} in state), None)")
            add(f"assert value is not None, {f'there is no {name}'!r}")
        script.assert_right("value", scenario.parameters[at].values)
    return script.text()


def _builder(script: Script, scenario: Scenario, hyper: Hyper) -> None:
    """Defines `build`, which gives the optimizers, outermost first."""
    check, add = script.check, script.lines.append
    add("\n\ndef build(params):")
    groups = []
    for index, own in enumerate(hyper.groups):
        members = [f"params[{at}]" for at, parameter in enumerate(scenario.parameters) if parameter.group == index]
        groups.append(f"dict(params=[{', '.join(members)}], {written([], own)})")
    held = "params" if hyper.groups == [{}] else f"[{', '.join(groups)}]"
    targets = [check.subject, *([check.case.wraps.optimizer] if check.case.wraps else [])]
    names = ["optimizer", "inner"][: len(targets)]
    for name, target, layer in reversed(list(zip(names, targets, hyper.layers, strict=True))):
        given = "" if layer.is_closed or not layer.args else f", {written([], layer.args)}"
        add(f"    {name} = {script.name(target)}({held}{given})")
        if layer.is_closed and layer.args:
            add(f"    for group in {name}.param_groups:\n        group.update({dict(layer.args)})")
        held = name
    if check.backend == "compile":
        add("    optimizer.step = torch.compile(optimizer.step)")
    add(f"    return [{', '.join(names)}]\n\n")
