import pytest
from support.places import NumPyPlace, TorchPlace


def _gpu_place(name, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("triton")
    if name == "interpreter":
        monkeypatch.setattr("nonlin._frontends.torch.execute.FORCE_GPU_BACKEND", True)
        return TorchPlace()
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return TorchPlace("cuda")


@pytest.fixture(params=["numpy", "torch", "interpreter", "cuda"])
def place(request, monkeypatch):
    """Where a generic test's arrays live, and so which front end and backend it exercises."""
    on_cpu = {"numpy": NumPyPlace, "torch": TorchPlace}.get(request.param)
    return on_cpu() if on_cpu else _gpu_place(request.param, monkeypatch)


@pytest.fixture(params=["interpreter", "cuda"])
def gpu(request, monkeypatch):
    """The places that the GPU backend serves: CPU tensors in Triton's interpreter, and a real device."""
    return _gpu_place(request.param, monkeypatch)
