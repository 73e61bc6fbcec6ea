import pytest
import torch
from torch import nn
from torch.optim import SGD

from harness import check_parameters
from harness.optim import LARS, Adam, MasterWeights

FIRST = "optimizer.param_groups[0]['params'][0]"


@pytest.fixture
def model():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).half()


def found(*args):
    return [(problem.kind, problem.tensor) for problem in check_parameters(*args)]


@pytest.mark.parametrize(
    "build",
    [
        SGD,
        Adam,
        lambda params: MasterWeights(LARS(SGD(params))),
        lambda params: MasterWeights(SGD(params), flat=True),
    ],
)
def test_no_false_alarms(model, build):
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    outsider = nn.Parameter(model[0].bias.detach().clone())
    optimizer = build([model[0].weight, model[0].bias, outsider])
    model(torch.ones(3).half()).sum().backward()
    optimizer.step()
    assert found(model, optimizer, [*model.parameters(), outsider, model[0].weight[0]]) == []


def test_a_parameter_in_no_group(model):
    first, second = (SGD(layer.parameters()) for layer in model)
    assert found(model, first) == [("no_group", "1.weight"), ("no_group", "1.bias")]
    assert found(model, [first, second]) == []


def test_a_parameter_wrapped_again(model):
    optimizer = SGD(model.parameters())
    model[0].weight = nn.Parameter(model[0].weight.data)
    (problem,) = check_parameters(model, optimizer)
    assert str(problem) == (
        f"{FIRST}: shares the memory of 0.weight but is another object; "
        "use an optimizer built over model.get_parameter('0.weight')"
    )


def test_masters_with_no_map(model):
    copies = [nn.Parameter(param.detach().float()) for param in model.parameters()]
    model[0].weight.detach().add_(1)
    problems = found(model, SGD(copies))
    assert [kind for kind, _ in problems] == ["dtype", "dtype", "dtype", "stale_master"]
    assert problems[-1][1] == FIRST


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_master_of_a_replaced_parameter_is_stale(model, flat, shift):
    optimizer = MasterWeights(SGD(model.parameters()), flat=flat)
    model[0].weight = nn.Parameter(model[0].weight.detach() + shift)
    assert found(model, optimizer) == [("stale_master", FIRST)]


def test_the_weight_penalty_problem(model):
    penalized = {model[1].weight}
    optimizer = MasterWeights(SGD(model.parameters()))
    masters = optimizer.param_groups[0]["params"]
    cast_back = [nn.Parameter(master.detach().half()) for master in masters]
    assert not any(tensor in penalized for tensor in masters + cast_back)
    assert [optimizer.model_of(master) in penalized for master in masters] == [False, False, True, False]

    wrong = {"back": cast_back[2], "master": masters[2], "wide": model[1].weight.float()}
    problems = check_parameters(model, optimizer, wrong)
    assert [problem.kind for problem in problems] == ["copy", "master", "dtype"]
    assert {problem.use for problem in problems} == {"model.get_parameter('1.weight')"}
    assert found(model, optimizer, [torch.ones(7)]) == [("no_group", "penalty_params[0]")]
    assert found(model, optimizer, penalized) == []


def test_bad_arguments(model):
    optimizer = SGD(model.parameters())
    for args, message in [
        ((optimizer, model), "model must"),
        ((model, None), "optimizer must"),
        ((model, optimizer, model[0].weight), "put it in a list"),
        ((model, optimizer, ["0.weight"]), "must be a tensor"),
    ]:
        with pytest.raises(TypeError, match=message):
            check_parameters(*args)
