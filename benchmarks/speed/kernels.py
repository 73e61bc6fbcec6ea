"""Real fused kernels in bf16, at sizes that their authors test, each with a reference in plain torch.

They need a CUDA GPU, and some need Liger or flash-linear-attention. Each function gives one `Kernel`.
"""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import baseline
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICE = "cuda"


class Kernel(NamedTuple):
    op: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: list[Tensor]
    keywords: dict[str, Any] | None = None  # for `harness.check`


def randn(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16()


def weight(*shape: int) -> Tensor:
    return randn(*shape, scale=shape[-1] ** -0.5)


def example(library: str, name: str) -> Callable[..., Any]:
    return runpy.run_path(str(EXAMPLES / library / "references.py"))[name]


def matmul() -> Kernel:
    return Kernel(torch.matmul, torch.matmul, [randn(4096, 4096), randn(4096, 4096)])


def _attention(backend: SDPBackend, *shape: int) -> Kernel:
    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return baseline.attention(q, k, v)

    return Kernel(attention, baseline.attention, [randn(*shape) for _ in "qkv"])


def flash_attention() -> Kernel:
    return _attention(SDPBackend.FLASH_ATTENTION, 1, 8, 4096, 64)


def cudnn_attention() -> Kernel:
    return _attention(SDPBackend.CUDNN_ATTENTION, 2, 8, 1024, 128)


def efficient_attention() -> Kernel:
    return _attention(SDPBackend.EFFICIENT_ATTENTION, 2, 8, 1000, 64)


def flex_attention() -> Kernel:
    """With a sliding window and capped scores, as in Gemma 2."""
    from torch.nn.attention import flex_attention as flex

    def is_visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < 256)

    def capped(score: Tensor, batch: Any, head: Any, query: Any, key: Any) -> Tensor:
        return 30 * torch.tanh(score / 30)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at = torch.arange(q.shape[-2], device=q.device)
        scores = capped(q @ k.mT / 8, None, None, None, None)
        return scores.masked_fill(~is_visible(None, None, at[:, None], at), -torch.inf).softmax(-1) @ v

    blocks = flex.create_block_mask(is_visible, None, None, 1024, 1024, DEVICE)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    inputs = [randn(2, 8, 1024, 64) for _ in "qkv"]
    return Kernel(lambda q, k, v: compiled(q, k, v, capped, blocks), reference, inputs)


def compiled_mlp() -> Kernel:
    def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        normed = F.rms_norm(x, x.shape[-1:], eps=1e-6)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    inputs = [randn(1024, 1024), weight(2816, 1024), weight(2816, 1024), weight(1024, 2816)]
    return Kernel(torch.compile(mlp, dynamic=False), mlp, inputs)


def grouped_matmul() -> Kernel:
    """The experts of an MoE layer, of which one gets no token."""
    counts = [400, 16, 0, 800, 64, 256, 112, 400]
    ends = torch.tensor(counts, device=DEVICE).cumsum(0).int()

    def reference(x: Tensor, experts: Tensor) -> Tensor:
        return torch.cat([rows @ expert.T for rows, expert in zip(x.split(counts), experts, strict=True)])

    inputs = [randn(2048, 1024), weight(8, 1024, 1024)]
    return Kernel(lambda x, experts: F.grouped_mm(x, experts.mT, offs=ends), reference, inputs)


def _liger(name: str) -> Callable[..., Any]:
    from liger_kernel.transformers import functional

    return getattr(functional, f"liger_{name}")


def liger_rms_norm() -> Kernel:
    keywords = {"args": {"eps": 1e-6}, "scratch": "upstream"}
    return Kernel(_liger("rms_norm"), example("liger", "rms_norm"), [randn(4096, 4096), randn(4096)], keywords)


def liger_layer_norm() -> Kernel:
    inputs = [randn(4096, 4096), randn(4096), randn(4096)]
    return Kernel(_liger("layer_norm"), example("liger", "layer_norm"), inputs, {"args": {"eps": 1e-5}})


def liger_swiglu() -> Kernel:
    inputs = [randn(2048, 14336), randn(2048, 14336)]
    return Kernel(_liger("swiglu"), example("liger", "swiglu"), inputs, {"scratch": [0, 1]})


def liger_rope() -> Kernel:
    angles = torch.arange(2048.0, device=DEVICE)[:, None] * 1e4 ** -(torch.arange(64, device=DEVICE) / 64)
    angles = angles.repeat(1, 2)[None]
    q, k = (randn(1, 2048, heads, 128).transpose(1, 2) for heads in (32, 8))
    keywords = {"scratch": [0, 1, "upstream"], "grad": [0, 1]}
    return Kernel(
        _liger("rope"), example("liger", "rope"), [q, k, angles.cos().bfloat16(), angles.sin().bfloat16()], keywords
    )


def liger_cross_entropy() -> Kernel:
    inputs = [randn(4096, 128_256), torch.randint(128_256, (4096,), device=DEVICE)]
    return Kernel(_liger("cross_entropy"), F.cross_entropy, inputs, {"scratch": 0})


def liger_linear_cross_entropy() -> Kernel:
    inputs = [randn(2048, 1024), weight(32_000, 1024), torch.randint(32_000, (2048,), device=DEVICE)]
    known = [{"kind": "state", "reason": "a second backward multiplies by the upstream gradient twice"}]
    reference = example("liger", "linear_cross_entropy")
    return Kernel(_liger("fused_linear_cross_entropy"), reference, inputs, {"known": known})


def _gate(*shape: int) -> Tensor:
    return F.logsigmoid(randn(*shape)) / 16


def fla_gated_linear_attention() -> Kernel:
    from fla.ops.gla import chunk_gla

    shape = (2, 256, 4, 64)
    inputs = [randn(*shape), randn(*shape), randn(*shape), _gate(*shape)]
    return Kernel(chunk_gla, example("fla", "gated_linear_attention"), inputs, {"args": {"scale": 0.125}})


def fla_simple_gla() -> Kernel:
    from fla.ops.simple_gla import chunk_simple_gla

    shape = (2, 256, 4, 64)
    inputs = [randn(*shape), randn(*shape), randn(*shape), _gate(*shape[:3])]
    return Kernel(chunk_simple_gla, example("fla", "simple_gla"), inputs, {"args": {"scale": 0.125}})


def fla_delta_rule() -> Kernel:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    shape = (2, 256, 4, 64)
    keys = F.normalize(randn(*shape), dim=-1)
    inputs = [randn(*shape), keys, randn(*shape), _gate(*shape[:3]), randn(*shape[:3]).sigmoid()]
    return Kernel(chunk_gated_delta_rule, example("fla", "gated_delta_rule"), inputs, {"args": {"scale": 0.125}})


def fla_hgrn() -> Kernel:
    from fla.ops.hgrn import fused_recurrent_hgrn

    return Kernel(fused_recurrent_hgrn, example("fla", "hgrn"), [randn(2, 256, 1024), _gate(2, 256, 1024)])


KERNELS = {
    make.__name__: make
    for make in (
        matmul,
        flash_attention,
        cudnn_attention,
        efficient_attention,
        flex_attention,
        compiled_mlp,
        grouped_matmul,
        liger_rms_norm,
        liger_layer_norm,
        liger_swiglu,
        liger_rope,
        liger_cross_entropy,
        liger_linear_cross_entropy,
        fla_gated_linear_attention,
        fla_simple_gla,
        fla_delta_rule,
        fla_hgrn,
    )
}
