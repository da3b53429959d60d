"""The modules that torch.nn lacks. Each also takes the keywords `precision`, `save`, `device` and `dtype`."""

from typing import Any

import torch
from torch import Tensor, nn

from nonlin import _activations as catalog
from nonlin.torch._formulas import capped_xielu
from nonlin.torch._generic import ActivationModule, Learnable, inverse_softplus
from nonlin.torch._options import WithOptions


class QuickGELU(ActivationModule):
    """`nonlin.quick_gelu` as a module."""

    def __init__(self, **options: Any) -> None:
        super().__init__(catalog.quick_gelu, **options)


class SquaredReLU(ActivationModule):
    """`nonlin.squared_relu` as a module."""

    def __init__(self, **options: Any) -> None:
        super().__init__(catalog.squared_relu, **options)


class Swish(ActivationModule):
    """`nonlin.swish` as a module."""

    def __init__(self, beta: float | Learnable = 1.0, **options: Any) -> None:
        super().__init__(catalog.swish, beta=beta, **options)


class Squareplus(ActivationModule):
    """`nonlin.squareplus` as a module."""

    def __init__(self, b: float | Learnable = 4.0, **options: Any) -> None:
        super().__init__(catalog.squareplus, b=b, **options)


class SoftReLU(ActivationModule):
    """`nonlin.soft_relu` as a module."""

    def __init__(self, threshold: float | Learnable = 40.0, **options: Any) -> None:
        super().__init__(catalog.soft_relu, threshold=threshold, **options)


class SwiGLU(ActivationModule):
    """`nonlin.swiglu` as a module. Call it on gate and up, or on one packed tensor."""

    def __init__(self, **options: Any) -> None:
        super().__init__(catalog.swiglu, **options)


class GeGLU(ActivationModule):
    """`nonlin.geglu` as a module. Call it on gate and up, or on one packed tensor."""

    def __init__(self, approximate: str = "none", **options: Any) -> None:
        super().__init__(catalog.geglu, approximate=approximate, **options)


class ReGLU(ActivationModule):
    """`nonlin.reglu` as a module. Call it on gate and up, or on one packed tensor."""

    def __init__(self, **options: Any) -> None:
        super().__init__(catalog.reglu, **options)


class ScaledSoftplus(ActivationModule):
    """`nonlin.scaled_softplus` with a learnable alpha, which stays positive, and a learnable clip if one is given."""

    def __init__(
        self,
        alpha: float = 1.0,
        clip: float | None = None,
        *,
        channels: int | None = None,
        dim: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(
            catalog.scaled_softplus,
            alpha=Learnable(alpha, channels, dim=dim, positive=True),
            clip=None if clip is None else Learnable(clip, channels, dim=dim),
            **options,
        )


class StarReLU(ActivationModule):
    """`nonlin.star_relu` with a learnable scale and bias. The defaults standardize the output of a normal input."""

    def __init__(
        self, scale: float = 0.8944, bias: float = -0.4472, *, channels: int = 1, dim: int = 1, **options: Any
    ) -> None:
        learned: dict[str, Any] = {
            "scale": Learnable(scale, channels, dim=dim),
            "bias": Learnable(bias, channels, dim=dim),
        }
        super().__init__(catalog.star_relu, **learned, **options)


class Snake(ActivationModule):
    """`nonlin.snake` with a learnable alpha for each channel, and a learnable, positive beta if one is given.

    alpha has the shape (1, channels, 1), so the state_dict is that of a Snake1d.
    """

    alpha: nn.Parameter

    def __init__(
        self, channels: int = 1, alpha: float = 1.0, beta: float | None = None, *, dim: int = 1, **options: Any
    ) -> None:
        divisor = None if beta is None else Learnable(beta, channels, dim=dim, positive=True)
        super().__init__(catalog.snake, alpha=Learnable(alpha, channels, dim=dim), beta=divisor, **options)
        self.alpha = nn.Parameter(self.alpha.detach().reshape(1, -1, 1).clone())


class XIELU(WithOptions):
    """`nonlin.xielu` with learnable alphas, and the state_dict of transformers' XIELUActivation.

    It uses softplus(alpha_p) and beta + softplus(alpha_n), and caps the argument of expm1 at eps.
    """

    beta: Tensor
    eps: Tensor

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not (alpha_p_init > 0 and alpha_n_init > beta):
            raise ValueError(
                f"XIELU: alpha_p_init must exceed 0 and alpha_n_init beta={beta}, got {alpha_p_init} and {alpha_n_init}"
            )
        self._init = (alpha_p_init, alpha_n_init, beta, eps)
        self.alpha_p = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.alpha_n = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.register_buffer("beta", torch.empty((), device=device, dtype=dtype))
        self.register_buffer("eps", torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the parameters and buffers their first values again."""
        alpha_p, alpha_n, beta, eps = torch.tensor(self._init, dtype=torch.float64, device="cpu")
        self.alpha_p.copy_(inverse_softplus(alpha_p))
        self.alpha_n.copy_(inverse_softplus(alpha_n - beta))
        self.beta.copy_(beta)
        self.eps.copy_(eps)

    def forward(self, input: Tensor) -> Tensor:
        alpha_p, excess = (nn.functional.softplus(raw).reshape(()) for raw in (self.alpha_p, self.alpha_n))
        return self._run(capped_xielu, input, alpha_p, self.beta + excess, self.beta, self.eps)
