"""Seeded random PyTorch programs, as source text.

Statements are drawn from templates, and one stays if eager PyTorch can run the program with it, forward and backward,
to numbers of moderate size. In a template, x, y and z are float tensors, m and n are masks, k is a number and d an axis
of x. Each statement has a twin for the run in float64, where a cast is a copy.
"""

import random
import warnings
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nonlin

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64


def _rows(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


_UNARY = _rows("sin; cos; tanh; sigmoid; relu; neg; abs; erf; exp; square; atan; expm1; sign; floor")
_BINARY = _rows("add; sub; mul; maximum; minimum")
_ELEMENTWISE = _rows("""
    {x}.{unary}(); torch.{unary}({x}); torch.{unary}(input={x}); {x}.{binary}({y}); torch.{binary}({x}, other={y})
    {x} + {y}; {x} + {y}; {x} * {y}; {x} * {y}; {x} - {y}; -{x}; +{x}; {x} * {k}; {k} - {x}; {x} / {k}; {x} + {k}
    {x} ** 2; {x}.pow(3); 2 ** {x}; {x} / ({y} * {y} + 1); ({x} * {x} + 0.5).rsqrt(); ({x}.abs() + 1).log()
    torch.add({x}, {y}, alpha={k}); torch.addcmul({x}, {y}, {z}, value=0.5); torch.lerp({x}, {y}, 0.25)
    F.silu({x}); F.gelu({x}); F.gelu({x}, approximate='tanh'); F.elu({x}, 0.5); F.leaky_relu({x}, 0.1); F.mish({x})
    F.softplus({x}); F.hardtanh({x}, -0.3, 0.7); F.hardswish({x}); F.relu6({x}); F.threshold({x}, 0.1, {k})
    F.logsigmoid({x}); F.relu(input={x}); F.softshrink({x}, 0.3); {x} * torch.sigmoid({x}); F.glu({x}, {d})
    {x}.clamp(-0.3, 0.9); {x}.clamp(min={k}); torch.clamp({x}, max={y}); F.dropout({x}, 0.5, False)
    torch.where({m}, {x}, {y}); torch.where({x} > {k}, {y}, 0.0); {x}.masked_fill({m}, {k}); {x} * {m}; {x} * ({y} > 0)
    {x} > {k}; {x} <= {y}; {x} == {y}; ~{m}; {m} & {n}; {m} | ({x} < 0); {x}.detach(); {x} + ({y} - {x}).detach()
    {x}.clone(); torch.zeros_like({x}) + {y}; torch.full_like({x}, 0.5) * {y}; {x} * {y}.detach(); F.dropout({x}, 0.0)
    torch.ones_like({x}); {x} ** 0; torch.where({x} > 0, {y}, {y})
    nonlin.silu({x}); nonlin.gelu({x}); nonlin.relu({x}); nonlin.swiglu({x}, {y}); nonlin.softmax({x}, {d})
""")
_REDUCING = _rows("""
    {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.mean({d}, True); {x}.mean(); torch.mean({x}, (0, -1), keepdim=True)
    {x}.amax({d}, keepdim=True); {x}.var({d}, keepdim=True); {x} - {x}.mean({d}, keepdim=True); {x}.logsumexp({d})
    {x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 0.1); {x}.softmax({d}); F.log_softmax({x}, dim={d})
    F.softmax({x}, -1); {x}.norm(dim={d}, keepdim=True); F.normalize({x}, dim={d}); {x}.max({d}, keepdim=True)[0]
    F.layer_norm({x}, {x}.shape[-1:], row, row2, 0.1); F.layer_norm({x}, {x}.shape[1:], eps=0.1)
    F.rms_norm({x}, {x}.shape[-1:], row, 0.1); F.group_norm({x}, 2, channel, channel2, 0.1)
    F.batch_norm({x}, mean, var, channel, channel2, True, 0.1, 0.1); F.batch_norm({x}, mean, var, training=True)
    F.batch_norm({x}, shift, scale, channel, channel2)
    F.instance_norm({x}, mean, var, channel, eps=0.1)
""")
_VIEWS = _rows("""
    {x}.view({x}.shape); {x}.view(-1, {x}.shape[-1]); {x}.reshape({x}.shape[0], -1); {x}.reshape({y}.shape)
    {x}.transpose(0, {d}); {x}.transpose(-1, -2); {x}.mT; {x}.movedim({d}, -1); {x}.permute(0, 2, 3, 1)
    {x}.contiguous()
    {x}[0]; {x}[:1]; {x}[..., :1]; {x}[..., ::2]; {x}[:, 1:]; {x}[...]; {x}.chunk(2, {d})[1]; {x}.unbind({d})[0]
    {x}.expand_as({y}); {x}.expand(2, *{x}.shape); {x}.unsqueeze({d}); {x}[None]; {x}.squeeze({d}); {x}.view_as({y})
    {x}.contiguous(memory_format=torch.channels_last); {x}.transpose(0, {d}).sin().transpose(0, {d})
    {x}.flatten(); {x}.flatten().tanh().view({x}.shape); F.silu({x}.chunk(2, {d})[0]) * {x}.chunk(2, {d})[1]
""")
_HEAVY = _rows("""
    {x} @ matrix; {x} @ matrix; F.linear({x}, matrix, row); F.linear({x}, matrix); {x} @ {y}.mT; {x}.cumsum({d})
    F.conv2d({x}, kernel, channel, padding=1); F.conv2d(F.pad({x}, (1, 1, 1, 1)), kernel); F.pad({x}, (1, -1))
    torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}]).sum(0); {x}.roll(1, {d}); {x}.flip({d})
    outside({x}); checkpoint(lambda a, b: (a * b).tanh() + a, {x}, {y}, use_reentrant=False)
""")
_WRITES = _rows("""
    {v} = {x}.{unary}_(); {x}.{unary}_(); {v} = torch.{unary}_({x}); {v} = {x}.{binary}_({y}); {x}.mul_({k})
    {x} += {y}; {x} += {y}; {x} *= {y}; {x} -= {k}; {x} /= 2; {m} &= {n}; {x}.clamp_(min={k})
    {v} = F.relu({x}, inplace=True); {v} = F.silu({x}, True); F.hardtanh({x}, -0.3, 0.7, True); F.leaky_relu_({x}, 0.1)
    {v} = F.relu(input={x}, inplace=True); {v} = F.dropout({x}, 0.5, False, True); {v} = nonlin.relu({x}, inplace=True)
    {x}[0] = {k}; {x}[..., :1] = {y}[..., :1]; {x}[{m}] = 0.5; {x}[0].mul_(2); {x}[:, 1:] += 1; {x}.view(-1).add_(1)
    {x}.copy_({y}); {x}.zero_(); {x}.fill_({k}); {x}.detach().mul_(0.5); {x}.addcmul_({y}, {z})
    {x}.lerp_({y}, 0.25); {v} = ({x} * {y}).transpose_(0, -1); torch.add({y}, 1, out={x}); mean.mul_(0.5)
    {v} = torch.ops.aten.mul_.Tensor({x}, {y}); {x}.reshape(-1).mul_(2); {x}.contiguous().add_(1)
    {x}.masked_fill_({m}, {k})
""")
_CASTS = _rows(
    "{x}.to({dtype}); {x}.to(dtype={dtype}); {x}.type({dtype}); {x}.float(); {x}.type_as({y}); {m}.to({dtype})"
)
_KINDS = {"elementwise": 11, "reducing": 3, "view": 2.5, "heavy": 2.5, "write": 3.5, "cast": 1}
_TEMPLATES = dict(zip(_KINDS, (_ELEMENTWISE, _REDUCING, _VIEWS, _HEAVY, _WRITES, _CASTS), strict=True))
_NUMBERS = "0.1", "0.5", "2", "-1.5", "1", "0.3", "number", "count", "x0.shape[0]"


@torch.compiler.disable
def _outside(x):
    """It breaks the graph."""
    return x


class Input(NamedTuple):
    shape: tuple  # None stands for the batch
    dtype: torch.dtype
    requires_grad: bool = False
    layout: str = "contiguous"

    def made(self, batch, generator, is_exact):
        shape = [batch if size is None else size for size in self.shape]
        x = torch.randn(shape, generator=generator)
        x = x > 0 if self.dtype is torch.bool else (x.abs() + 0.5 if self.layout == "positive" else x).to(self.dtype)
        x = x.double() if is_exact and x.is_floating_point() else x
        if self.layout == "channels_last" and x.ndim > 2:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        elif self.layout == "transposed" and x.ndim > 1:
            x = x.mT.contiguous().mT
        elif self.layout == "strided" and x.ndim:
            x = x.new_empty_strided(shape, [2 * stride for stride in x.stride()]).copy_(x)
        return x.requires_grad_(self.requires_grad)


class Program(NamedTuple):
    inputs: dict
    lines: list  # each is a statement and its twin
    outputs: list
    dynamic: bool
    recompute: bool
    coarsest: torch.dtype

    def source(self, is_exact=False):
        body = [*(line[is_exact] for line in self.lines), f"return {', '.join(self.outputs)},"]
        return f"def program({', '.join(self.inputs)}, number, count):\n" + "".join(f"    {each}\n" for each in body)

    def function(self, is_exact=False):
        names = {
            "torch": torch,
            "F": functional,
            "nonlin": nonlin,
            "outside": _outside,
            "checkpoint": checkpoint,
            "__name__": __name__,
        }
        exec(self.source(is_exact), names)
        return names["program"]

    def arguments(self, batch=3, is_exact=False):
        """The leaves that need gradients, and the arguments. Some of those are computed, and so may be written to."""
        generator = torch.Generator().manual_seed(batch)
        given = {name: each.made(batch, generator, is_exact) for name, each in self.inputs.items()}
        args = [x.clone() if name == "x1" and x.requires_grad else x for name, x in given.items()]
        return [x for x in given.values() if x.requires_grad], [*args, batch / 4, batch - 1]

    def __str__(self):
        used = (f"{name}: {tuple(each)}" for name, each in self.inputs.items() if self.source().count(name) > 1)
        return "\n".join([*used, f"dynamic={self.dynamic}, recompute={self.recompute}", self.source()])


def _inputs(rng):
    dtype = rng.choices(FLOATS, (12, 3, 1, 2))[0]
    shape = rng.choice(
        [(None, 4, 6), (None, 4, 6), (None, 6), (None, 4, 6, 6), (None, 4, 2, 6), (None, 4, 1, 6), (1, 4, 6)]
    )
    width, channels = shape[-1], shape[1]

    def data(shape, dtype=dtype, chance=0.7):
        layout = rng.choices(("contiguous", "channels_last", "transposed", "strided"), (6, 2, 1, 1))[0]
        return Input(shape, dtype, dtype is not torch.bool and rng.random() < chance, layout)

    def part():
        return tuple(size if rng.random() < 0.6 else 1 for size in shape)[rng.choice((0, 0, 1, 2)) :]

    def weight(*shape):
        return Input(shape, dtype, rng.random() < 0.8)

    return {
        "x0": data(shape, chance=0.9), "x1": data(shape), "x2": data(shape, chance=0.2),
        "x3": data(part(), rng.choice((dtype, dtype, torch.float32))),
        "x4": data((), rng.choice((dtype, *FLOATS[::3]))),
        "mask": data(rng.choice((shape, part())), torch.bool), "row": weight(width), "row2": weight(width),
        "channel": weight(channels), "channel2": weight(channels), "matrix": weight(width, width),
        "kernel": weight(channels, channels, 3, 3), "mean": Input((channels,), dtype),
        "var": Input((channels,), dtype, False, "positive"), "shift": Input((channels,), dtype),
        "scale": Input((channels,), dtype, False, "positive"),
    }  # fmt: skip


def _values(program):
    """Those of its outputs, or None if it is no good."""
    leaves, args = program.arguments()
    try:
        with warnings.catch_warnings(action="error"):
            values = program.function()(*args)
            loss = sum(y.float().sin().sum() for y in values if y.requires_grad)
            found = torch.autograd.grad(loss, leaves, allow_unused=True) if isinstance(loss, torch.Tensor) else ()
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, Warning):
        return None
    are_moderate = all(0 < y.numel() < 4000 and y.float().abs().max() < 100 for y in values)
    are_known = all(y.dtype in (*FLOATS, torch.bool) for y in values)
    return values if are_moderate and are_known and all(g is None or g.abs().max() < 1e4 for g in found) else None


def _statement(rng, values, name, weights, has_autocast):
    def chosen(is_mask, decay):
        names = [each for each, x in values.items() if (x.dtype is torch.bool) == is_mask]
        return rng.choices(names, [decay**k + 0.03 for k in reversed(range(len(names)))])[0]

    kind = rng.choices([*_KINDS], weights)[0]
    x, dtype = chosen(False, 0.35), rng.choices(FLOATS, (4, 2, 1, 1))[0]
    fields = {
        "v": name, "x": x, "y": chosen(False, 0.9), "z": chosen(False, 0.9), "m": chosen(True, 0.5),
        "k": rng.choice(_NUMBERS), "d": rng.randrange(-1, max(values[x].ndim, 1)), "dtype": dtype,
        "unary": rng.choice(_UNARY), "binary": rng.choice(_BINARY), "n": chosen(True, 1),
    }  # fmt: skip
    template = twin = rng.choice(_TEMPLATES[kind])
    if kind == "cast":
        dtype = torch.float32 if "float" in template else values[fields["y"]].dtype if "_as" in template else dtype
        twin = "{m}.double()" if "{m}" in template else "{x}" if dtype is values[x].dtype else "{x}.clone()"
    start = "" if kind == "write" else f"{name} = "
    if rng.random() < (0.15 if kind == "write" else 0.04):
        start = f"with torch.no_grad(): {start}"
    elif has_autocast and rng.random() < (0.8 if kind == "heavy" else 0.3):
        start = f"with torch.autocast('cpu', torch.bfloat16): {start}"
    return start + template.format(**fields), start + twin.format(**fields)


def program_of(seed):
    rng = random.Random(seed)
    inputs, length, has_autocast = _inputs(rng), rng.randrange(4, 17), rng.random() < 0.12
    names = ["mask", "x4", "x3", "x2", "x1", "x0"]
    program = Program(inputs, [], names, rng.random() < 0.25, rng.random() < 0.8, torch.float64)
    values, types = _values(program), {inputs["x0"].dtype}
    weights = [weight * rng.choice((0.5, 1, 1, 3)) for weight in _KINDS.values()]
    while len(program.lines) < length:
        name = f"v{len(program.lines)}"
        line = _statement(rng, dict(zip(program.outputs, values, strict=True)), name, weights, has_autocast)
        longer = program._replace(
            lines=[*program.lines, line], outputs=program.outputs + [name] * (f"{name} = " in line[0])
        )
        if (found := _values(longer)) is not None:
            program, values = longer, found
    types |= {y.dtype for y in values if y.is_floating_point()}
    made, text = program.outputs[len(names) :], program.source().rpartition("return")[0]
    is_unread = {each: text.count(each) == 1 for each in made}
    outputs = [each for each in made[:-1] if rng.random() < (0.85 if is_unread[each] else 0.12)] + made[-1:]
    outputs += [rng.choice(names)] * (not outputs or rng.random() < 0.1)
    return program._replace(outputs=outputs, coarsest=max(types, key=lambda each: torch.finfo(each).eps))
