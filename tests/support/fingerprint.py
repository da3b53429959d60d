"""Digests of the results of many calls, to compare between machines. `python -m support.fingerprint [all]`.

The inputs are made from integers, so they are the same everywhere. It needs no framework.
"""

import hashlib
import json
import sys
from functools import cache, partial

import numpy as np

import nonlin
from nonlin import math as m
from nonlin._backends.cpu.plan import Plan
from nonlin._backends.cpu.threads import POOL
from nonlin._definition.formula import RUNTIME
from nonlin._frontends.numpy_library import element_type, numpy_dtype
from nonlin._kernels.layout import Operand
from nonlin._kernels.saving import preset
from support.cases import CASES, DTYPES

_SAMPLE = ("gelu", "mish", "snake", "softplus")


def _words(count, seed):
    """SplitMix64."""
    z = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z


@cache
def ordinary(shape, dtype, seed=0):
    """Values in [−8, 8)."""
    values = (_words(int(np.prod(shape)), seed).view(np.int64) >> 11).astype(np.float64) * 2.0**-49
    return (values if dtype == np.float64 else values.astype(np.float32)).astype(dtype).reshape(shape)


@cache
def whole_line(dtype):
    """Every 16-bit pattern. Of a wider type: ordinary values, tails, special values, and random bits."""
    if dtype.itemsize == 2:
        return np.arange(65536 + 7).astype(np.uint16).view(dtype)
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    subnormal = np.arange(1, 4000, 37).astype(f"u{dtype.itemsize}").view(dtype)
    near = ordinary((2048,), dtype)
    return np.concatenate([near, near * 16, near * 128, special, subnormal, _words(4096, 1).view(dtype)])


@nonlin.activation
def every_primitive(x, a=0.75):
    """Those that the catalog leaves out."""
    bounded = m.atan2(x, a) + m.erf(x) * m.cos(x) + m.erfc(a * x) + m.exp2(-m.abs(x)) + m.erfinv(a * m.sin(x))
    return bounded + m.floor(x) - m.round(x) + m.log(m.abs(x)) - m.log10(m.abs(x)) + m.abs(x) ** a


def _run(op, arrays):
    operands = [each if isinstance(each, tuple) else (_operand(each), each) for each in arrays]
    plan = Plan(op, [operand for operand, _ in operands])
    results = [
        np.zeros(each.shape, np.uint8 if each.dtype.kind == "mask" else numpy_dtype(each.dtype))
        for each in plan.results
    ]
    plan.run([each.ctypes.data for each in (*(array for _, array in operands), *results)], POOL)
    return list(zip(plan.results, results, strict=True))


def _operand(array):
    return Operand(element_type(array.dtype, "x"), array.shape, array.strides)


def _through_a_mask(x, g):
    """Only autograd asks for masks, and PyTorch may not be there."""
    scheme = preset(nonlin.relu6._formula.variant((RUNTIME, False)).op, (0,), "mask")
    (_, y), mask = _run(scheme.forward, [x])
    return y, _run(scheme.backward((0,)), [x, mask, g])[0][1]


def _layout_calls(dtype):
    x, g = ordinary((6, 37, 1021), dtype), ordinary((6, 37, 1021), dtype, 1)
    slopes = partial(nonlin.leaky_relu.grad, wrt=("x", "negative_slope"))
    yield "strided", partial(nonlin.silu, x[:, ::-2, ::3])
    yield "packed", partial(nonlin.reglu.grad, g[..., :5], x[..., :10])
    yield "mask", partial(_through_a_mask, x[..., :1019], g[..., :1019])
    yield "sum along rows", partial(slopes, g, x, ordinary((37, 1), np.dtype("f4")))
    yield "sum across rows", partial(slopes, g, x, ordinary((1021,), dtype))


@nonlin.activation
def _normed(x, w):
    return nonlin.silu(nonlin.group_norm(x, 2, w, w))


def _dropped(x):
    np.random.seed(0)
    return nonlin.dropout(x, 0.3)


def _reduction_calls(dtype, everything):
    """In blocks and over whole arrays, along rows and across them. Lengths are no multiples of any vector's."""
    for shape in [(6, 38, 1021), (1, 4, 70_001), (301, 4, 5)] if everything else [(6, 38, 1021)]:
        x, g, w = ordinary(shape, dtype), ordinary(shape, dtype, 1), ordinary(shape[1:2], np.dtype("f4"))
        yield f"softmax {shape}", partial(nonlin.softmax, x)
        yield f"group_norm's gradients {shape}", partial(_normed.grad, g, x, w, wrt=("x", "w"))
        yield f"dropout {shape}", partial(_dropped, x)
        if everything:
            last = x.swapaxes(1, 2).copy().swapaxes(1, 2)
            yield f"log_softmax across rows {shape}", partial(nonlin.log_softmax, x, 1)
            yield f"group_norm with channels last {shape}", partial(_normed, last, w)
            yield f"batch_norm's gradient {shape}", partial(nonlin.batch_norm.grad, g, last, None, None, w, w, True)
            row = ordinary(shape[2:], dtype, 2)
            yield (
                f"layer_norm's gradients {shape}",
                partial(nonlin.layer_norm.grad, g, x, shape[2], row, wrt=("x", "weight")),
            )


def calls(everything):
    """(name, call). The sample has each dtype, each kind of walk and the longest programs."""
    for k, case in enumerate(case for case in CASES if everything or case.name in _SAMPLE):
        for dtype in DTYPES if everything else [DTYPES[k % len(DTYPES)]]:
            for order in range(3 if everything and dtype == np.float32 else 2):
                yield f"{case} {dtype} order {order}", partial(case.evaluate, whole_line(dtype), order)
        if everything or not k:
            dtype = DTYPES[(k + 1) % 3]
            yield f"{case} {dtype} high", partial(case.evaluate, whole_line(dtype), precision="high")
            for order in (0, 1):
                yield (
                    f"{case} fast order {order}",
                    partial(case.evaluate, whole_line(DTYPES[2]), order, precision="fast"),
                )
    for dtype in DTYPES if everything else DTYPES[2:3]:
        yield f"every primitive {dtype}", partial(every_primitive, whole_line(dtype))
        for name, call in (*_layout_calls(dtype), *_reduction_calls(dtype, everything)):
            yield f"{name} {dtype}", call
    for name in ("int8", "uint8", "int16", "uint32", "int64", "uint64") if everything else ("int8", "uint64"):
        yield f"clamp {name}", partial(nonlin.hardtanh, _words(67, 2).view(name), -3.5, 1e18)
        yield f"widen {name}", partial(nonlin.softshrink, _words(67, 2).view(name))
    tiny = np.full(100_003, 12345, np.uint64).view(np.float64)
    minus_one = np.full(tiny.shape, -1.0)
    yield "subnormal sum", partial(nonlin.leaky_relu.grad, tiny, minus_one, np.ones(()), wrt="negative_slope")


def digest(results):
    """Of the bits, NaN payloads aside. No floating-point operation is involved."""
    hashed = hashlib.sha256()
    for array in map(np.asarray, results if isinstance(results, tuple) else [results]):
        words = array.flatten().view(f"u{array.itemsize}")
        if array.dtype.kind not in "iu":
            magnitude = words & words.dtype.type(np.iinfo(words.dtype).max >> 1)
            words[magnitude > np.array(np.inf, array.dtype).view(words.dtype)] = 1
        hashed.update(words.tobytes())
    return hashed.hexdigest()[:16]


def fingerprint(everything=False):
    return {name: digest(call()) for name, call in calls(everything)}


def differences(found, expected):
    assert found.keys() == expected.keys()
    return [name for name in expected if found[name] != expected[name]]


if __name__ == "__main__":
    print(json.dumps(fingerprint(sys.argv[1:] == ["all"])))
