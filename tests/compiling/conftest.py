import pytest


@pytest.fixture(autouse=True)
def _always_fresh(fresh_dynamo):
    pass
