import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from support.processes import python
from support.ulp import same_bits

import nonlin
from nonlin import math as m
from nonlin._backends.cpu.threads import POOL

X = np.linspace(-5, 5, 240, dtype=np.float32).reshape(4, 6, 10)
G = np.cos(X)
ALPHA = np.linspace(0.5, 2, 10, dtype=np.float32)


def lazy(x, chunks=3):
    return da.from_array(x, chunks)


def refuse_to_compute(*args, **kwargs):
    raise AssertionError("computed")


@pytest.mark.parametrize(
    "call",
    [
        lambda x, g, alpha: nonlin.mish(x),
        lambda x, g, alpha: nonlin.gelu(x, precision="high"),
        lambda x, g, alpha: nonlin.celu(x, alpha),
        lambda x, g, alpha: nonlin.celu(x, ALPHA),
        lambda x, g, alpha: nonlin.celu(X, alpha),
        lambda x, g, alpha: nonlin.celu(x[0, :, :1], alpha),
        lambda x, g, alpha: nonlin.celu(x[0, 0, 0], alpha[0]),
        lambda x, g, alpha: nonlin.celu(x[:0], alpha),
        lambda x, g, alpha: nonlin.celu(x[x > -1], 2),
        lambda x, g, alpha: nonlin.celu.grad(g, x, alpha),
        lambda x, g, alpha: nonlin.celu.grad(g, x, alpha, wrt="alpha"),
        lambda x, g, alpha: nonlin.celu.grad(g, x, alpha[:6, None], wrt=("x", "alpha"))[1],
        lambda x, g, alpha: nonlin.celu.grad(g, x, 2.0, wrt="alpha"),
        lambda x, g, alpha: nonlin.celu.grad(g[0, 0, 0], x[0, 0, 0], 2.0, wrt="alpha"),
        lambda x, g, alpha: nonlin.celu.grad(g, x[..., :1], alpha),
        lambda x, g, alpha: nonlin.celu.grad(g.astype("f2"), x.astype("f2"), alpha.astype("f2"), wrt="alpha"),
        lambda x, g, alpha: nonlin.elu.grad_from_output(g, nonlin.elu(x)),
        lambda x, g, alpha: nonlin.silu.derivative(x, order=2),
        lambda x, g, alpha: nonlin.prelu(x, alpha[:6]),
        lambda x, g, alpha: nonlin.prelu.grad(g, x, alpha[:6], wrt="weight"),
        lambda x, g, alpha: nonlin.swiglu(x),
        lambda x, g, alpha: nonlin.swiglu(x, g),
        lambda x, g, alpha: nonlin.glu.grad(g[:, :3], x, 1),
        lambda x, g, alpha: nonlin.glu.derivative(x, 0),
        lambda x, g, alpha: nonlin.relu6(x.astype(np.int16)),
        lambda x, g, alpha: nonlin.tanh(x.astype(np.int16)),
    ],
)
def test_a_call_is_lazy_and_has_the_bits_of_numpys(call):
    with dask.config.set(scheduler=refuse_to_compute):
        result = call(lazy(X), lazy(G, 4), lazy(ALPHA, 7))
    expected = call(X, G, ALPHA)
    assert isinstance(result, da.Array) and result.dtype == expected.dtype
    assert result.shape == expected.shape or np.isnan(result.shape).all()
    assert same_bits(result.compute(), expected)


def test_chunks_and_masks_are_kept():
    x = da.ma.masked_greater(lazy(X), 4)
    y = nonlin.silu(x)
    assert y.chunks == nonlin.swiglu.grad(G[..., :5], x).chunks == x.chunks
    assert np.array_equal(y.compute().mask, X > 4)
    expected = nonlin.swish.grad(G, x.compute(), ALPHA, wrt="beta")
    assert same_bits(nonlin.swish.grad(G, x, ALPHA, wrt="beta").compute().data, expected.data)


def test_random_slopes_are_drawn_lazily():
    slopes = -nonlin.rrelu(-da.ones(1000, chunks=300), 0.1, 0.3, training=True).compute()
    assert 0.1 <= slopes.min() < 0.11 and 0.29 < slopes.max() <= 0.3


def test_names_depend_on_the_formula_and_its_arguments_alone():
    def scaled(k):
        return nonlin.activation(lambda x: k * m.tanh(x))

    x = da.ones(6, chunks=2)
    assert scaled(2)(x).name == scaled(2)(x).name != scaled(3)(x).name
    assert nonlin.elu(x, 0.5).name != nonlin.elu(x, 0.25).name
    script = "import dask.array as da, nonlin; print(nonlin.gelu(da.ones(6, chunks=2), 'tanh').name)"
    assert python(script).stdout.strip() == nonlin.gelu(x, "tanh").name


def test_a_chunk_runs_on_its_tasks_thread_alone(monkeypatch):
    requests = []
    monkeypatch.setattr(POOL, "assemble", lambda wanted: requests.append(wanted) or (1, 0))
    x = np.ones(1 << 18, np.float32)
    nonlin.mish(lazy(x, -1)).compute()
    assert not requests
    nonlin.mish(x)
    assert requests


def test_memory_is_bounded_by_the_chunks_in_flight():
    chunk, count = 1 << 17, 128
    x = da.linspace(0, 1, chunk * count, chunks=chunk)
    dbeta = nonlin.swish.grad(nonlin.swish(x, 0.0), x, 0.0, wrt="beta")
    nonlin.swish.grad(nonlin.swish(x[:8], 0.0), x[:8], 0.0, wrt="beta").compute()
    tracemalloc.start()
    total = dbeta.compute(scheduler="threads", num_workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == pytest.approx(x.size / 32, rel=1e-6)  # the sum of x/2 · x²/4
    assert peak < x.nbytes / 10


def test_a_cluster_runs_a_definition_that_its_workers_cannot_import():
    @nonlin.activation
    def serf(x, beta=1.0):
        return x * m.erf(m.softplus(beta * x))

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=True, **options) as cluster, Client(cluster):
        x = lazy(X, (2, 6, 5))
        got = dask.compute(serf(x, ALPHA), *serf.grad(G, x, ALPHA, wrt=("x", "beta")))
    assert all(map(same_bits, got, (serf(X, ALPHA), *serf.grad(G, X, ALPHA, wrt=("x", "beta")))))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nonlin.silu(x, out=x), TypeError, "silu: out= and inplace=True need .* Dask arrays"),
        (lambda x: nonlin.silu(x, inplace=True), TypeError, "silu: out= and inplace=True"),
        (lambda x: nonlin.silu(x * 1j), TypeError, "silu: x must have dtype .* got complex64"),
        (lambda x: nonlin.elu(x, ALPHA[:3]), ValueError, "elu: alpha must broadcast"),
        (lambda x: nonlin.elu.grad(x[0], x), ValueError, "elu: g must have the output's shape"),
        (lambda x: nonlin.glu(x[..., 1:]), ValueError, "glu: x must have an even size"),
        (lambda x: nonlin.glu(x[x > 0]), ValueError, "glu: x must have a known size"),
        (lambda x: nonlin.scaled_softplus(x, -ALPHA), ValueError, "alpha must be positive"),
        (lambda x: nonlin.scaled_softplus(x, x).compute(), ValueError, "alpha must be positive"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(lazy(X))
