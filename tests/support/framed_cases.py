"""Formulas with reductions, each beside PyTorch's own ops."""

import torch
import torch.nn.functional as F

import nonlin
from nonlin import math as m
from support.torch_cases import Pair


@nonlin.activation
def group_silu(x, w):
    return nonlin.silu(nonlin.group_norm(x, 2, w, w * w))


@nonlin.activation
def peak_scaled(x, w):
    return x * w / m.amax(m.abs(x), (0, -1))


@nonlin.activation
def gated_norm(x):
    return nonlin.rms_norm(nonlin.swiglu(x), (3,))


@nonlin.activation(inputs=2)
def post_norm(x, r, w, b, p=0.25):
    return nonlin.silu(nonlin.layer_norm(r + nonlin.dropout(x, p), (64,), w, b))


def _group_silu(x, w):
    groups = x.unflatten(1, (2, 3))
    variance, mean = torch.var_mean(groups, 2, correction=0, keepdim=True)
    return F.silu(((groups - mean) / (variance + 1e-5).sqrt()).flatten(1) * w + w * w)


def _standardized(x, dim):
    variance, mean = torch.var_mean(x, dim, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


# The norms are written out, since some of PyTorch's own have wrong second derivatives in forward mode.
FRAMED = [
    Pair("softmax", lambda x, p: nonlin.softmax(x * p), lambda x, p: (x * p).softmax(-1)),
    Pair("log_softmax", lambda x, p: nonlin.log_softmax(x * p, 0), lambda x, p: (x * p).log_softmax(0)),
    Pair("logsumexp", lambda x, p: nonlin.logsumexp(x * p, 1), lambda x, p: (x * p).exp().sum(1).log()),
    Pair(
        "rms_norm",
        lambda x, p: nonlin.rms_norm(x, (6,), p, 1e-3),
        lambda x, p: x * p * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt(),
    ),
    Pair("layer_norm", lambda x, p: nonlin.layer_norm(x, (6,), p, p), lambda x, p: _standardized(x, 1) * p + p),
    Pair("group_silu", group_silu, _group_silu),
    Pair(
        "batch_norm",
        lambda x, p: nonlin.batch_norm(x, None, None, p, p, True),
        lambda x, p: _standardized(x, 0) * p + p,
    ),
    Pair("peak_scaled", peak_scaled, lambda x, p: x * p / x.abs().amax()),
    Pair(
        "gated_norm",
        lambda x, p: gated_norm(x * p),
        lambda x, p: F.rms_norm(F.silu((x * p)[:, :3]) * (x * p)[:, 3:], (3,)),
    ),
]
