"""Two namespaces with the same names: nonlin's, and plain PyTorch as its reference. A test formula takes either."""

import math
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import nonlin
from nonlin import math as m

FUNCTIONS = ["softmax", "log_softmax", "logsumexp", "rms_norm", "layer_norm", "group_norm", "batch_norm", "dropout"]
_ACTIVATIONS = ["silu", "gelu", "relu", "sigmoid", "softplus", "prelu", "glu"]
_ELEMENTARY = ["tanh", "sin", "exp", "log", "sqrt", "rsqrt", "abs", "where"]
_OWN = ["sum", "mean", "amax", "halves", "stop_gradient", "surrogate", "with_derivative"]


def _amax(x, dim, keepdim):
    return x.amax(dim, keepdim) if x.numel() else x.sum(dim, keepdim) - math.inf


def _reduced(reduce, x, dim, groups=None):
    dims = [*dim] if isinstance(dim, tuple) else [dim]
    dims = [k % max(x.ndim, 1) if k != ... and k < 0 else k for k in dims]
    if dims[-1] is ...:
        dims[-2:] = range(dims[-2], x.ndim)
    if not dims or not x.ndim:
        return x
    if groups is None:
        return reduce(x, dims, True)
    runs = x.unflatten(dims[0], (groups, x.shape[dims[0]] // groups))
    folded = reduce(runs, [k + (k >= dims[0]) for k in dims], True)
    return folded.squeeze(dims[0] + 1).repeat_interleave(x.shape[dims[0]] // groups, dims[0])


def _normalized(x, dim, weight, bias, eps, groups=None, centered=True):
    """PyTorch's own kernels have wrong or no derivatives beyond the second."""
    x = x - _reduced(torch.mean, x, dim, groups) if centered else x
    y = x * torch.rsqrt(_reduced(torch.mean, x * x, dim, groups) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _channels(x, *vectors):
    return [None if each is None else each.reshape(-1, *[1] * (x.ndim - 2)) for each in vectors]


def _batch_norm(x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    mean, variance, weight, bias = _channels(x, mean, variance, weight, bias)
    if training:
        return _normalized(x, (0, 2, ...), weight, bias, eps)
    return (x - mean) * torch.rsqrt(variance + eps) * (1 if weight is None else weight) + (0 if bias is None else bias)


def _with_derivative(value, slopes):
    """Exact to first order only, so it serves slopes that are constants."""
    return value.detach() + sum(slope * (u - u.detach()) for u, slope in slopes)


def _logsumexp(x, dim, keepdim=False):
    return torch.logsumexp(x, dim, keepdim)


FUSED = SimpleNamespace(
    **{name: getattr(nonlin, name) for name in FUNCTIONS + _ACTIVATIONS},
    **{name: getattr(m, name) for name in _ELEMENTARY + _OWN[:-1]},
    with_derivative=lambda value, slopes: m.with_derivative(value, dict(slopes)),
)
PLAIN = SimpleNamespace(
    **{name: getattr(F, name) for name in _ACTIVATIONS if name not in ("silu", "softplus")},
    **{name: getattr(torch, name) for name in _ELEMENTARY},
    silu=lambda x: x * torch.sigmoid(x),
    softplus=partial(F.softplus, threshold=700),
    sum=partial(_reduced, torch.sum),
    mean=partial(_reduced, torch.mean),
    amax=partial(_reduced, _amax),
    halves=lambda x, dim=-1: x.unflatten(dim, (2, -1)).unbind(dim - (dim < 0)),
    stop_gradient=torch.detach,
    surrogate=lambda value, smooth: value.detach() + (smooth - smooth.detach()),
    with_derivative=_with_derivative,
    softmax=lambda x, dim=-1: torch.exp(x - torch.logsumexp(x, dim, True)),
    log_softmax=lambda x, dim=-1: x - torch.logsumexp(x, dim, True),
    logsumexp=_logsumexp,
    rms_norm=lambda x, shape, w=None, eps=2.0**-52: _normalized(x, (-len(shape), ...), w, None, eps, centered=False),
    layer_norm=lambda x, shape, w=None, b=None, eps=1e-5: _normalized(x, (-len(shape), ...), w, b, eps),
    group_norm=lambda x, groups, w=None, b=None, eps=1e-5: _normalized(x, (1, ...), *_channels(x, w, b), eps, groups),
    batch_norm=_batch_norm,
)


def both(formula):
    """`formula(namespace, x, ...)` as an activation, and as plain PyTorch."""
    return nonlin.activation(name="f")(partial(formula, FUSED)), partial(formula, PLAIN)


def noise(shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def results(y):
    return y if isinstance(y, tuple) else (y,)


def derivatives(f, args, order):
    """The results, then the gradients of their weighted sum, then those of a weighted sum of the gradients, and so on.
    Each order is also taken along the weights of the one before."""
    leaves = [each.detach().requires_grad_() for each in args]
    found = [results(f(*leaves))]
    for k in range(order):
        live = [(y, noise(y.shape, 100 * k + j + 50, y.dtype)) for j, y in enumerate(found[-1]) if y.requires_grad]
        ys, weights = [y for y, _ in live], [g.requires_grad_() for _, g in live]
        more = k + 1 < order
        gradients = torch.autograd.grad(ys, leaves, weights, True, more, allow_unused=True) if ys else leaves
        found.append(
            [g if ys and g is not None else torch.zeros_like(x) for g, x in zip(gradients, leaves, strict=True)]
        )
        if not k and more:
            own = dict(zip((j for j, y in enumerate(found[0]) if y.requires_grad), weights, strict=True))
            leaves += [own.get(j, torch.zeros_like(y, requires_grad=True)) for j, y in enumerate(found[0])]
    return [[each.detach() for each in group] for group in found]


def tangents(f, args):
    with forward_ad.dual_level():
        ys = results(f(*(forward_ad.make_dual(x, noise(x.shape, 30 + k, x.dtype)) for k, x in enumerate(args))))
        return [torch.zeros_like(y) if t is None else t for y, t in map(forward_ad.unpack_dual, ys)]


def assert_near(got, true, tolerance=1e-10, note=""):
    """Relative to the largest finite magnitude in each array, or to 1. NaN and infinities have to match."""
    assert len(got) == len(true), note
    for k, (a, b) in enumerate(zip(got, true, strict=True)):
        a = torch.as_tensor(a)
        scale = max(float(b.nan_to_num(0, 0, 0).abs().max()), 1) if b.numel() else 1
        torch.testing.assert_close(
            a.double(), b, rtol=0, atol=tolerance * scale, equal_nan=True, msg=lambda text, k=k: f"{note} [{k}] {text}"
        )


def assert_same_derivatives(formula, args, order, tolerance=1e-10, note=""):
    f, plain = both(formula) if callable(formula) else formula
    found, true = derivatives(f, args, order), derivatives(plain, [each.double() for each in args], order)
    for k in range(order + 1):
        assert_near(found[k], true[k], tolerance, f"{note} order {k}")
