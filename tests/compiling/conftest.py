import pytest
import torch

from nonlin.torch._compiling import running


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def any_size(monkeypatch):
    """Tensors of any size are fused, so that tiny programs reach the kernels."""
    monkeypatch.setattr(running, "SMALLEST", 2)
