"""ONNX's own node tests, from the installed package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import nonlin
from nonlin import math as m


def reducing(function):
    """`function(x, axes)` keeps them."""

    def operator(x, given=(), axes=(), keepdims=1, noop_with_empty_axes=0):
        axes = tuple(map(int, (*given, *axes)))
        if not axes and noop_with_empty_axes:
            return function(x[None], 0)[0]
        y = function(x, axes or tuple(range(x.ndim)) or 0)
        return y if keepdims else y.squeeze(axes or None)

    return operator


def batch_normalization(x, weight, bias, mean, variance, epsilon=1e-5, momentum=0.9, training_mode=0):
    """ONNX's momentum is the share of the old value, and its running variance is biased."""
    new_mean, new_variance, count = mean.copy(), variance.copy(), x.size // x.shape[1]
    y = nonlin.batch_norm(x, new_mean, new_variance, weight, bias, bool(training_mode), 1 - momentum, epsilon)
    return y, new_mean, new_variance - (new_variance - momentum * variance) / count


def dropout(x, given=None, training_mode=False, ratio=0.5, seed=None):
    return nonlin.dropout(x, ratio if given is None else given, bool(training_mode))


# Each takes the node's inputs and attributes, with ONNX's defaults. Its Selu and HardSigmoid have free constants.
OPERATORS = {
    "BatchNormalization": batch_normalization,
    "Celu": lambda x, alpha=1.0: nonlin.celu(x, alpha),
    "Clip": lambda x, low=None, high=None: nonlin.hardtanh(
        x, -np.inf if low is None else low if high is None else np.minimum(low, high), np.inf if high is None else high
    ),
    "Dropout": dropout,
    "Elu": lambda x, alpha=1.0: nonlin.elu(x, alpha),
    "Gelu": lambda x, approximate=b"none": nonlin.gelu(x, approximate.decode()),
    "GroupNormalization": lambda x, w, b, num_groups, epsilon=1e-5: nonlin.group_norm(x, num_groups, w, b, epsilon),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: nonlin.hardsigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": nonlin.hardswish,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: nonlin.group_norm(x, x.shape[1], w, b, epsilon),
    "LayerNormalization": lambda x, w, b, axis=-1, epsilon=1e-5: nonlin.layer_norm(x, x.shape[axis:], w, b, epsilon),
    "LeakyRelu": lambda x, alpha=0.01: nonlin.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: nonlin.log_softmax(x, axis),
    "Mish": nonlin.mish,
    "PRelu": lambda x, slope: nonlin.prelu(x, slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape)),
    "RMSNormalization": lambda x, w, axis=-1, epsilon=1e-5: nonlin.rms_norm(x, x.shape[axis:], w, epsilon),
    "ReduceLogSumExp": reducing(lambda x, dim: nonlin.logsumexp(x, dim, keepdim=True)),
    "ReduceMax": reducing(nonlin.activation(lambda x, dim: m.amax(x, dim))),
    "ReduceMean": reducing(nonlin.activation(lambda x, dim: m.mean(x, dim))),
    "ReduceSum": reducing(nonlin.activation(lambda x, dim: m.sum(x, dim))),
    "Relu": nonlin.relu,
    "Selu": lambda x, alpha=None, gamma=None: nonlin.selu(x) if alpha is None else gamma * nonlin.elu(x, alpha),
    "Shrink": lambda x, bias=0.0, lambd=0.5: {0.0: nonlin.hardshrink, lambd: nonlin.softshrink}[bias](x, lambd),
    "Sigmoid": nonlin.sigmoid,
    "Softmax": lambda x, axis=-1: nonlin.softmax(x, axis),
    "Softplus": nonlin.softplus,
    "Softsign": nonlin.softsign,
    "Swish": lambda x, alpha=1.0: nonlin.swish(x, alpha),
    "Tanh": nonlin.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: nonlin.threshold(x, alpha, 0),
}


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if len(case.model.graph.node) == 1]


def applies(operator, args):
    """Not where the answer comes from ONNX's own generator, or is a reduction that is no float."""
    if operator == "Dropout":
        return len(args) < 3 or not (args[1] and args[2])
    return not (operator.startswith("Reduce") and args[0].dtype.kind in "biu")


def test_node_tests(node_tests):
    """One test, since generating the cases is slow and each pytest worker would do it again."""
    seen = set()
    for case in node_tests:
        (node,) = case.model.graph.node
        if node.op_type not in OPERATORS:
            continue
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for inputs, outputs in case.data_sets:
            given = iter(map(np.asarray, inputs))
            args = [next(given) if name else None for name in node.input]
            if not applies(node.op_type, args):
                continue
            seen.add(node.op_type)
            found = OPERATORS[node.op_type](*args, **attributes)
            # Of further outputs, nonlin has the running statistics and no others.
            for got, expected in zip(found if type(found) is tuple else [found], outputs, strict=False):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
                rtol = max(case.rtol, 2.0**-7) if got.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(np.float64(got), np.float64(expected), rtol, case.atol, err_msg=case.name)
    assert seen == set(OPERATORS)
