import pytest
from support.places import NumPyPlace, TorchPlace


@pytest.fixture(params=["numpy", "torch"])
def place(request):
    """Where a generic test's arrays live, and so which front end and backend it exercises."""
    return {"numpy": NumPyPlace, "torch": TorchPlace}[request.param]()
