"""A tensor that a formula makes counts as a number only if numbers alone determine it."""

import pytest
import torch
import torch.nn.functional as F

from nonlin import activation


@pytest.mark.parametrize("draw", [F.rrelu, torch.rrelu, F.dropout])
def test_a_draw_is_not_frozen_into_a_constant(draw):
    f = activation(lambda x: x * draw(torch.tensor(-1.0), training=True))
    with pytest.raises(TypeError, match="make it an argument"):
        f(torch.ones(3))
