import pytest
from support.processes import python

pytest.importorskip("accelerate")


def test_accelerate_passes_the_name_on_and_still_refuses_others():
    from accelerate.utils import TorchDynamoPlugin

    assert TorchDynamoPlugin(backend="nonlin").to_kwargs()["backend"] == "nonlin"
    with pytest.raises(ValueError, match="NONESUCH"):
        TorchDynamoPlugin(backend="nonesuch")


@pytest.mark.long
@pytest.mark.parametrize("imports", ["nonlin.torch, accelerate", "accelerate, nonlin.torch"])
def test_either_may_be_imported_first(imports):
    code = f"import {imports}; print(accelerate.utils.TorchDynamoPlugin(backend='nonlin').to_kwargs()['backend'])"
    assert python(code).stdout == "nonlin\n"
