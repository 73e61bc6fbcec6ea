import pytest

from harness.optim import LossScaler

TRACES = [
    ({"scale": 8, "window": 3}, "oooXoooXXo", [8, 8, 16, 8, 8, 8, 16, 8, 4, 4]),
    ({"scale": 8, "window": 100, "tolerance": 0.25}, "ooooXoXo", [8, 8, 8, 8, 8, 8, 4, 4]),
    ({"scale": 4, "floor": 2}, "XXXX", [2, 2, 2, 2]),
]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(("options", "events", "expected"), TRACES)
def test_traces(options, events, expected, resume):
    scaler, scales = LossScaler(**options), []
    for event in events:
        if resume:
            saved, scaler = scaler.state_dict(), LossScaler()
            scaler.load_state_dict(saved)
        scaler.update(event == "X")
        scales.append(scaler.scale)
    assert scales == expected


def test_reaching_the_minimum_raises_each_time_and_keeps_the_scale():
    scaler = LossScaler(4, minimum=1)
    scaler.update(True)
    for _ in range(2):
        with pytest.raises(FloatingPointError, match="minimum"):
            scaler.update(True)
        assert scaler.scale == 2


@pytest.mark.parametrize("option", [{"scale": 0}, {"factor": 0.5}, {"window": 0}, {"tolerance": 2}, {"floor": 1e9}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LossScaler(**option)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="upgrade"):
        LossScaler().load_state_dict({**LossScaler().state_dict(), "format": 2})
