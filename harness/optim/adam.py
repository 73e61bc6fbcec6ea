"""Adam with fairscale's update formula and its four precision modes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .precision import Precision, PrecisionError
from .sync import Sync
from .tensors import HALVES, all_finite, at_least_fp32, wide_dtype
from .validation import require_at_least, require_count, require_format

_KEY = "adam"
_FORMAT = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")
_TOP_SCALE = 2.0**16


def _check_options(options: Mapping[str, Any]) -> None:
    if options.get("amsgrad"):
        raise RuntimeError("this Adam has no AMSGrad variant; use torch.optim.Adam for amsgrad=True")
    require_at_least(0, lr=options["lr"], eps=options["eps"], weight_decay=options["weight_decay"])
    try:
        first, second = options["betas"]
        valid = 0 <= first < 1 and 0 <= second < 1
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, got {options['betas']!r}")


class Adam(Optimizer):
    """`p -= a * (m / (sqrt(v) + eps) + weight_decay * p)`, where `a = lr * sqrt(1 - b2**t) / (1 - b1**t)`.

    >>> optimizer = Adam(model.half().parameters(), lr=1e-3, precision="memory_efficient")

    This is neither torch's Adam nor its AdamW: `eps` meets the uncorrected `v`, and the decay is multiplied by `a`.
    Arithmetic is fp32 or better, and each stored value is rounded once. Without `precision`, each 16-bit parameter
    gets an fp32 master. Only the pure mode skips a step with non-finite gradients; the others let them through.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        amsgrad: bool = False,
        precision: Precision | str | None = None,
        optim_scale: float | None = None,
        scale_interval: int = 2000,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_options({**defaults, "amsgrad": amsgrad})
        require_count(scale_interval=scale_interval)
        self._mode = None if precision is None else Precision(precision)
        if optim_scale is None:
            optim_scale = _TOP_SCALE if self._pure else 1.0
        require_at_least(1, optim_scale=optim_scale)
        self._scale, self._scale_interval, self._clean_steps = float(optim_scale), scale_interval, 0
        self._sync = Sync()
        super().__init__(params, {**defaults, "bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_mode", "_scale", "_scale_interval", "_clean_steps", "_sync")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    @property
    def precision(self) -> Precision:
        """The mode that was asked for; otherwise mixed if any parameter has 16 bits, and full if none has."""
        if self._mode is not None:
            return self._mode
        mixed = any(param.dtype in HALVES for param in self._params())
        return Precision.MIXED_PRECISION if mixed else Precision.FULL_PRECISION

    @property
    def optim_scale(self) -> float:
        """The pure mode stores its moments multiplied by this. Setting it rescales them, so the true ones stay."""
        return self._scale

    @optim_scale.setter
    def optim_scale(self, scale: float) -> None:
        require_at_least(1, optim_scale=scale)
        if not self._rescale(float(scale)):
            raise ValueError(f"optim_scale={scale} would overflow the stored moments; it stays at {self._scale}")

    @property
    def _pure(self) -> bool:
        return self._mode is Precision.PURE_FP16

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _masters(self) -> dict[Tensor, Tensor]:
        return {param: state["master"] for param, state in self.state.items() if "master" in state}

    def _state_dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        dtypes = dict.fromkeys(_MOMENTS, param.dtype if self._pure else wide_dtype(param))
        if param.dtype in HALVES and self._mode in (None, Precision.MIXED_PRECISION):
            dtypes["master"] = torch.float32
        return dtypes

    def _check_dtype(self, param: Tensor) -> None:
        if not param.is_floating_point():
            raise PrecisionError(f"Adam needs real floating-point parameters, got {param.dtype}")
        if self._mode not in (None, Precision.FULL_PRECISION) and param.dtype not in HALVES:
            raise PrecisionError(
                f"precision={self.precision.value!r} needs fp16 or bf16 parameters, got {param.dtype}; "
                "cast the model, or leave precision unset"
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_options(param_group)
            for param in param_group["params"]:
                self._check_dtype(param)
        except Exception:
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(p, p.grad, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for param, grad, _ in work:
            self._check_dtype(param)
            if grad.layout != torch.strided:
                raise RuntimeError("Adam does not support sparse gradients; use torch.optim.SparseAdam")
        # This check computes the moments twice, but holding them all would cost the memory that this mode saves.
        stored = (self._stored(m, p) for p, grad, group in work for m in self._moments(p, grad, group))
        if self._pure and not all_finite(stored):
            self._back_off()
            return loss
        self._sync.reconcile(self._masters())
        for param, grad, group in work:
            self._update(param, grad, group)
        self._sync.mark(self._masters())
        if self._pure and work:
            self._count_clean_step()
        return loss

    def _moments(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """This step's true moments. Nothing is written."""
        state, grad, (first, second) = self.state.get(param, {}), grad.to(wide_dtype(param)), group["betas"]
        mean, square = (at_least_fp32(state[name]) if name in state else torch.zeros_like(grad) for name in _MOMENTS)
        if self._pure:
            mean, square = mean / self._scale, square / self._scale
        return first * mean + (1 - first) * grad, second * square + (1 - second) * grad * grad

    def _stored(self, moment: Tensor, param: Tensor) -> Tensor:
        return (moment * self._scale).to(param.dtype) if self._pure else moment

    def _update(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        mean, square = self._moments(param, grad, group)
        state = self.state[param]
        count = state["step"] = int(state.get("step", 0)) + 1
        for name, dtype in self._state_dtypes(param).items():
            if name not in state:
                state[name] = param.to(dtype, copy=True) if name == "master" else torch.empty_like(param, dtype=dtype)
        for name, moment in zip(_MOMENTS, (mean, square), strict=True):
            state[name].copy_(self._stored(moment, param))

        rate, (first, second) = float(group["lr"]), group["betas"]
        if group["bias_correction"]:
            rate *= math.sqrt(1 - second**count) / (1 - first**count)
        weight = at_least_fp32(state.get("master", param))
        update = mean / ((square + group["eps"]).sqrt() if group["eps_inside_sqrt"] else square.sqrt() + group["eps"])
        if group["weight_decay"]:
            update = update + group["weight_decay"] * weight
        weight = weight - rate * update
        if "master" in state:
            state["master"].copy_(weight)
        param.copy_(weight)

    def _back_off(self) -> None:
        self._clean_steps = 0
        if self._scale < 2:
            raise RuntimeError(
                f"Adam's moments overflow even at optim_scale={self._scale}, which cannot fall below 1; the gradients "
                "are non-finite or too large for 16-bit moments: clip them, or use precision='memory_efficient'"
            )
        self._rescale(self._scale / 2)

    def _count_clean_step(self) -> None:
        self._clean_steps += 1
        if self._clean_steps >= self._scale_interval:
            self._clean_steps = 0
            if self._scale < _TOP_SCALE:
                self._rescale(min(2 * self._scale, _TOP_SCALE))

    @torch.no_grad()
    def _rescale(self, scale: float) -> bool:
        """Changes nothing, and returns false, if a stored moment would overflow."""
        if self._pure:
            ratio = scale / self._scale
            moments = [state[name] for state in self.state.values() for name in _MOMENTS if name in state]
            if ratio > 1 and not all_finite((at_least_fp32(m) * ratio).to(m.dtype) for m in moments):
                return False
            for moment in moments:
                moment.copy_(at_least_fp32(moment) * ratio)
        self._scale = scale
        return True

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with the mode and the scale's bookkeeping under the key "adam"."""
        own = {
            "format": _FORMAT,
            "precision": self.precision.value,
            "optim_scale": self._scale,
            "scale_interval": self._scale_interval,
            "clean_steps": self._clean_steps,
        }
        return {**super().state_dict(), _KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model's weights are not written: load them too, before or after."""
        if _KEY not in state_dict:
            raise ValueError(f"this state has no key {_KEY!r}, so harness.optim.Adam did not save it")
        own = state_dict[_KEY]
        require_format("Adam", own, _FORMAT)
        if own["precision"] != self.precision.value:
            raise ValueError(f"this state has precision={own['precision']!r}, not {self.precision.value!r}")
        # torch's loader would round fp32 moments and masters to the parameter's dtype, so it gets only the groups.
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        pairs = zip(self._params(), indices, strict=False)
        state = {param: self._restored(param, saved) for param, i in pairs if (saved := state_dict["state"].get(i))}
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        self.state.update(state)
        self._scale, self._scale_interval = own["optim_scale"], own["scale_interval"]
        self._clean_steps = own["clean_steps"]
        self._sync.mark(self._masters())

    def _restored(self, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        state = {"step": saved["step"]}
        for name, dtype in self._state_dtypes(param).items():
            if name in saved:
                if saved[name].shape != param.shape:
                    shapes = f"{tuple(saved[name].shape)}, but its parameter has {tuple(param.shape)}"
                    raise ValueError(f"a saved {name} has shape {shapes}")
                state[name] = saved[name].to(param.device, dtype, copy=True)
        return state
