"""The modules that torch.nn has. Each is a subclass of its namesake, whose constructor and state it keeps."""

from torch import Tensor, nn

from nonlin import _activations as catalog
from nonlin.torch._options import WithOptions


class CELU(WithOptions, nn.CELU):
    """`nonlin.celu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.celu, input, self.alpha, self.inplace)


class ELU(WithOptions, nn.ELU):
    """`nonlin.elu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.elu, input, self.alpha, self.inplace)


class GELU(WithOptions, nn.GELU):
    """`nonlin.gelu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.gelu, input, self.approximate)


class GLU(WithOptions, nn.GLU):
    """`nonlin.glu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.glu, input, self.dim)


class Hardshrink(WithOptions, nn.Hardshrink):
    """`nonlin.hardshrink` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.hardshrink, input, self.lambd)


class Hardsigmoid(WithOptions, nn.Hardsigmoid):
    """`nonlin.hardsigmoid` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.hardsigmoid, input, self.inplace)


class Hardswish(WithOptions, nn.Hardswish):
    """`nonlin.hardswish` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.hardswish, input, self.inplace)


class Hardtanh(WithOptions, nn.Hardtanh):
    """`nonlin.hardtanh` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.hardtanh, input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(WithOptions, nn.LeakyReLU):
    """`nonlin.leaky_relu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.leaky_relu, input, self.negative_slope, self.inplace)


class LogSigmoid(WithOptions, nn.LogSigmoid):
    """`nonlin.logsigmoid` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.logsigmoid, input)


class Mish(WithOptions, nn.Mish):
    """`nonlin.mish` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.mish, input, self.inplace)


class PReLU(WithOptions, nn.PReLU):
    """`nonlin.prelu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.prelu, input, self.weight)


class ReLU(WithOptions, nn.ReLU):
    """`nonlin.relu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.relu, input, self.inplace)


class ReLU6(WithOptions, nn.ReLU6):
    """`nonlin.relu6` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.relu6, input, self.inplace)


class RReLU(WithOptions, nn.RReLU):
    """`nonlin.rrelu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.rrelu, input, self.lower, self.upper, self.training, self.inplace)


class SELU(WithOptions, nn.SELU):
    """`nonlin.selu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.selu, input, self.inplace)


class Sigmoid(WithOptions, nn.Sigmoid):
    """`nonlin.sigmoid` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.sigmoid, input)


class SiLU(WithOptions, nn.SiLU):
    """`nonlin.silu` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.silu, input, self.inplace)


class Softplus(WithOptions, nn.Softplus):
    """`nonlin.softplus` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.softplus, input, self.beta, self.threshold)


class Softshrink(WithOptions, nn.Softshrink):
    """`nonlin.softshrink` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.softshrink, input, self.lambd)


class Softsign(WithOptions, nn.Softsign):
    """`nonlin.softsign` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.softsign, input)


class Tanh(WithOptions, nn.Tanh):
    """`nonlin.tanh` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.tanh, input)


class Tanhshrink(WithOptions, nn.Tanhshrink):
    """`nonlin.tanhshrink` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.tanhshrink, input)


class Threshold(WithOptions, nn.Threshold):
    """`nonlin.threshold` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(catalog.threshold, input, self.threshold, self.value, self.inplace)
