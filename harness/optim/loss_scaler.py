"""Dynamic loss scaling (Micikevicius et al. 2018), on fairseq's schedule."""

from typing import Any

from .validation import require_at_least, require_count, require_format

_FORMAT = 1
_SAVED = (
    *("scale", "factor", "window", "tolerance", "floor", "minimum"),
    *("_steps", "_last_overflow", "_last_rescale", "_overflows"),
)


class LossScaler:
    """Multiplies `scale` by `factor` after each `window` clean steps in a row, and divides it on overflow.

    >>> optimizer = MasterWeights(inner, loss_scale=LossScaler(2**7, window=500))

    An overflow lowers the scale only if overflows make up at least `tolerance` of the steps since it last changed.
    It is never lowered past `floor`. Reaching `minimum` means that the run has diverged.
    """

    def __init__(
        self,
        scale: float = 2.0**15,
        *,
        factor: float = 2.0,
        window: int = 2000,
        tolerance: float = 0.0,
        floor: float = 0.0,
        minimum: float = 1e-4,
    ) -> None:
        require_at_least(0, scale=scale, tolerance=tolerance, floor=floor, minimum=minimum)
        require_at_least(1, factor=factor)
        require_count(window=window)
        if tolerance > 1:
            raise ValueError(f"tolerance is a share of the steps and must not exceed 1, got {tolerance}")
        if scale <= minimum or scale < floor:
            raise ValueError(f"scale must be above minimum={minimum} and at least floor={floor}, got {scale}")
        self.scale, self.factor, self.window = float(scale), float(factor), window
        self.tolerance, self.floor, self.minimum = float(tolerance), float(floor), float(minimum)
        self._steps, self._last_overflow, self._last_rescale, self._overflows = 0, -1, -1, 0

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)}" for name in _SAVED if not name.startswith("_"))
        return f"LossScaler({options})"

    def update(self, overflow: bool) -> None:
        """Records one step. Raises `FloatingPointError`, and records nothing, if the scale would reach `minimum`."""
        if overflow:
            self._record_overflow()
        elif (self._steps - self._last_overflow) % self.window == 0:
            self.scale, self._last_rescale = self.scale * self.factor, self._steps
        self._steps += 1

    def _record_overflow(self) -> None:
        overflows = self._overflows + 1
        if overflows / (self._steps - self._last_rescale) >= self.tolerance:
            lowered = max(self.scale / self.factor, self.floor)
            if lowered <= self.minimum:
                raise FloatingPointError(
                    f"gradients overflow at loss scale {self.scale}, and a lower one would reach "
                    f"minimum={self.minimum}; the loss has probably diverged: lower the learning rate, or use bf16"
                )
            self.scale, self._last_rescale, overflows = lowered, self._steps, 0
        self._last_overflow, self._overflows = self._steps, overflows

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, **{name.lstrip("_"): getattr(self, name) for name in _SAVED}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_format("LossScaler", state_dict, _FORMAT)
        if missing := [name.lstrip("_") for name in _SAVED if name.lstrip("_") not in state_dict]:
            raise ValueError(f"this LossScaler state lacks {', '.join(missing)}")
        for name in _SAVED:
            setattr(self, name, state_dict[name.lstrip("_")])
