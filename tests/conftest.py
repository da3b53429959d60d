import gc
import pickle
from contextlib import ExitStack

import pytest
from support import optional
from support.places import NumPyPlace, TorchPlace

import nonlin

gc.set_threshold(50_000, 20, 20)  # with every framework loaded, frequent collections take a twentieth of the run


def _gpu_place(name, request):
    import torch

    from nonlin._frontends.torch import devices

    optional.triton()
    if name == "interpreter":
        stack = ExitStack()
        request.addfinalizer(stack.close)
        stack.enter_context(devices.interpreting())
        return TorchPlace()
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return TorchPlace("cuda")


@pytest.fixture(params=["numpy", "torch", "interpreter", "cuda"])
def place(request):
    """Where a generic test's arrays live, and so which front end and backend it exercises."""
    on_cpu = {"numpy": NumPyPlace, "torch": TorchPlace}.get(request.param)
    return on_cpu() if on_cpu else _gpu_place(request.param, request)


@pytest.fixture(params=["interpreter", "cuda"])
def gpu(request):
    """The places that the GPU backend serves: CPU tensors in Triton's interpreter, and a real device."""
    return _gpu_place(request.param, request)


@pytest.fixture
def any_size(monkeypatch):
    """Tensors of any size are fused, so that tiny programs reach the kernels."""
    from nonlin.torch._compiling import running
    from nonlin.torch._patching import fusing

    monkeypatch.setattr(running, "SMALLEST", 2)
    fusing.fused.cache_clear()
    yield
    fusing.fused.cache_clear()


@pytest.fixture
def threads():
    """`nonlin.set_num_threads`, for the length of a test."""
    yield nonlin.set_num_threads
    nonlin.set_num_threads(None)


@pytest.fixture
def fresh_dynamo():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def triton_cache_apart(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


@pytest.fixture
def loads(monkeypatch):
    """`pickle.loads`, as in a process that has met none of the activations."""

    def load(data):
        monkeypatch.setattr("nonlin._definition.pickling._known", {})
        return pickle.loads(data)

    return load
