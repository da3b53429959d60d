"""Run by test_jax.py, with two host devices."""

from importlib import import_module

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nonlin

set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
shard_map = getattr(jax, "shard_map", None) or import_module("jax.experimental.shard_map").shard_map
X = np.linspace(-5, 5, 48, dtype=np.float32).reshape(8, 6)
ALPHA = np.linspace(0.5, 2, 6, dtype=np.float32)
gradients = jax.grad(lambda f, *args: f(*args).sum(), (1, 2))


def check(got, expected, sharding):
    assert got.sharding.is_equivalent_to(sharding, got.ndim), got.sharding
    np.testing.assert_allclose(got, expected, rtol=3e-6, atol=3e-6)


dx, dalpha = nonlin.celu.grad(np.ones_like(X), X, ALPHA, wrt=("x", "alpha"))
norm = nonlin.activation(lambda x, weight: nonlin.silu(nonlin.layer_norm(x, 6, weight)))
of_norm = norm.grad(np.ones_like(X), X, ALPHA, wrt=("x", "weight"))
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    rows, everywhere = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    x, alpha = jax.device_put(X, rows), jax.device_put(ALPHA, everywhere)
    assert len(x.devices()) == 2
    check(nonlin.celu(x, ALPHA), nonlin.celu(X, ALPHA), rows)
    check(nonlin.swiglu(x), nonlin.swiglu(X), rows)
    check(nonlin.relu.derivative(x, order=2), 0, rows)
    check(nonlin.celu.grad(x, x, alpha, wrt="alpha"), nonlin.celu.grad(X, X, ALPHA, wrt="alpha"), everywhere)
    with set_mesh(mesh):
        by_shard = shard_map(nonlin.celu, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        norms = shard_map(norm, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        for f, g in ((nonlin.celu, norm), (by_shard, norms)):
            got = jax.jit(gradients, static_argnums=0)(f, x, alpha)
            check(got[0], dx, rows)
            check(got[1], dalpha, everywhere)
            dx_of_norm, dweight = jax.jit(gradients, static_argnums=0)(g, x, alpha)
            check(dx_of_norm, of_norm[0], rows)
            check(dweight, of_norm[1], everywhere)
        check(nonlin.softmax(x, 0), nonlin.softmax(X, 0), rows)
