"""ONNX's own node tests, from the installed package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import nonlin

# Each takes the node's inputs and attributes, with ONNX's defaults. Its Selu and HardSigmoid have free constants.
OPERATORS = {
    "Celu": lambda x, alpha=1.0: nonlin.celu(x, alpha),
    "Clip": lambda x, low=None, high=None: nonlin.hardtanh(
        x, -np.inf if low is None else low if high is None else np.minimum(low, high), np.inf if high is None else high
    ),
    "Elu": lambda x, alpha=1.0: nonlin.elu(x, alpha),
    "Gelu": lambda x, approximate=b"none": nonlin.gelu(x, approximate.decode()),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: nonlin.hardsigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": nonlin.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: nonlin.leaky_relu(x, alpha),
    "Mish": nonlin.mish,
    "PRelu": lambda x, slope: nonlin.prelu(x, slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape)),
    "Relu": nonlin.relu,
    "Selu": lambda x, alpha=None, gamma=None: nonlin.selu(x) if alpha is None else gamma * nonlin.elu(x, alpha),
    "Shrink": lambda x, bias=0.0, lambd=0.5: {0.0: nonlin.hardshrink, lambd: nonlin.softshrink}[bias](x, lambd),
    "Sigmoid": nonlin.sigmoid,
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


def test_node_tests(node_tests):
    """One test, since generating the cases is slow and each pytest worker would do it again."""
    seen = set()
    for case in node_tests:
        (node,) = case.model.graph.node
        if node.op_type not in OPERATORS:
            continue
        seen.add(node.op_type)
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        for inputs, (expected,) in case.data_sets:
            given = iter(map(np.asarray, inputs))
            got = OPERATORS[node.op_type](*(next(given) if name else None for name in node.input), **attributes)
            assert got.dtype == expected.dtype, case.name
            rtol = max(case.rtol, 2.0**-7) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol, err_msg=case.name)
    assert seen == set(OPERATORS)
