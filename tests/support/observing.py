"""All that a caller can see of a function, so that two functions can be compared."""

import torch
from torch import Tensor


def _loss(tensors, seed):
    """Every element has its own weight, which every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    terms = [(y, torch.randint(-8, 9, y.shape, generator=generator) / 8) for y in tensors if y is not None]
    return sum((y.double() * weight).sum() for y, weight in terms if y.requires_grad)


def _gradients(loss, wrt, **options):
    if not (isinstance(loss, Tensor) and wrt):
        return [None] * len(wrt)
    return torch.autograd.grad(loss, wrt, allow_unused=True, **options)


def _results(outputs, args):
    """An argument that is no leaf may have been written to."""
    return [*outputs, *(x for x in args if isinstance(x, Tensor) and not x.is_leaf)]


def _first_equal(items):
    return [items.index(each) for each in items]


def _named(name, tensors):
    return {f"{name} {k}": None if x is None else x.detach().clone() for k, x in enumerate(tensors)}


def observed(function, leaves, args):
    """Facts that have to be equal, and tensors that have to be close."""
    outputs = function(*args)
    given = [x for x in args if isinstance(x, Tensor)]
    seen = [*given, *outputs]
    facts = {
        "dtypes": [x.dtype for x in seen],
        "shapes": [x.shape for x in seen],
        "strides": [[step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in seen],
        "requires_grad": [x.requires_grad for x in seen],
        "objects": _first_equal([*map(id, seen)]),
        "storages": _first_equal([x.untyped_storage().data_ptr() for x in seen]),
    }
    tensors = _named("argument", given) | _named("output", outputs)
    wrt = [*leaves, *(y for y in outputs if y.requires_grad)]
    tensors |= _named("gradient of the last output", _gradients(_loss(outputs[-1:], 0), wrt, retain_graph=True))
    first = _gradients(_loss(_results(outputs, args), 1), wrt, create_graph=True)
    tensors |= _named("gradient", first)
    second = _gradients(_loss(first[: len(leaves)], 2), leaves)
    # Whether a second derivative that vanishes is None or zeros is an accident of PyTorch's formulas.
    return facts, tensors | _named("second", [0 * x if g is None else g for g, x in zip(second, leaves, strict=True)])


def after_writes(function, leaves, args, places):
    """The gradients, if the tensors at these places among the arguments and outputs change before the backward pass."""
    outputs = function(*args)
    for x in map([*args, *outputs].__getitem__, places):
        with torch.set_grad_enabled(not x.is_leaf):
            x.logical_not_() if x.dtype is torch.bool else x.mul_(-2)
    return _named("gradient after writes", _gradients(_loss(_results(outputs, args), 3), leaves))


def allowed_writes(function, arguments, among=None):
    """As many places as the function lets one write to. `arguments()` gives new leaves and arguments."""
    places, args = [], arguments()[1]
    for place, x in enumerate([*args, *function(*args)]):
        try:
            if isinstance(x, Tensor) and (among is None or place in among):
                after_writes(function, *arguments(), [*places, place])
                places.append(place)
        except RuntimeError:
            pass
    return places


def assert_as_accurate(ours, eager, exact, eps):
    """Within four times eager's largest error, plus four roundings. At a jump either side's branch will do.

    Float64 has no reference but eager itself, and so `eps` has to stand for eager's error too.
    """
    for name, theirs in eager.items():
        assert (ours[name] is None) == (theirs is None), f"{name} is {ours[name]}, and in eager code {theirs}"
        if theirs is None:
            continue
        assert (ours[name].dtype, ours[name].shape) == (theirs.dtype, theirs.shape), name
        got, theirs, true = (each[name].double() for each in (ours, eager, exact))
        finite = theirs.isfinite() & true.isfinite()
        if finite.any():
            bound = 4 * (theirs - true)[finite].abs().max() + 4 * eps * true[finite].abs().max().clamp(min=1)
            error = torch.minimum((got - true).abs(), (got - theirs).abs())[finite].max()
            assert error <= bound, f"{name} is off by {error:.3g}, and may be by {bound:.3g}"
