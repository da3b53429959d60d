"""What autograd keeps of a call."""

from collections.abc import Sequence
from typing import Any

from nonlin._frontends import requirements
from nonlin._frontends.base import Site
from nonlin._frontends.torch import checks
from nonlin._frontends.torch.context import is_distributed
from nonlin._frontends.torch.recording import Kept
from nonlin._kernels.saving import Scheme, required_scheme, schemes


def _preferred(site: Site, wrt: tuple[int, ...], is_view: bool) -> list[Scheme]:
    """The smallest that give the same bits as keeping the input. In place, the input would have to be copied."""
    op = site.op
    if site.save is not None:
        return [required_scheme(op, wrt, site.save)]
    order = (op.save, "output", "mask") if is_view else (op.save, "mask", "output") if site.out else (op.save, "mask")
    available = schemes(op, wrt)
    return [available[save] for save in (*order, "input") if save in available]


def kept_of(site: Site, args: Sequence[Any], wrt: tuple[int, ...], is_view: bool) -> Kept:
    """For an activation. `is_view` says that it overwrites one, which may have no second output beside it."""
    for scheme in _preferred(site, wrt, is_view):
        if site.save is not None:
            checks.parameters(scheme.backward, args)
        elif checks.can_read(scheme.backward, args) and not checks.violation(scheme.backward, args):
            break
    if scheme.save == "mask" and any(map(is_distributed, args)):  # it has no placements to line a gradient up with
        scheme = schemes(site.op, wrt)["input"]
    return Kept(wrt, scheme, scheme.save == "mask" and not is_view)


def deciding(site: Site, kept: Kept | None) -> list[type]:
    """The types of the caller's values on which the call's validity, or what is kept of it, depends."""
    candidates = _preferred(site, kept.wrt, False) if kept and kept.scheme else []
    subjects = {k for op in (site.op, *(each.backward for each in candidates)) for k in requirements.subjects(op)}
    return [site.kinds[site.inputs[k]] for k in subjects if site.inputs[k] < len(site.kinds)]
