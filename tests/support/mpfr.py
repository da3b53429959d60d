"""The references again on MPFR's numbers, which are several times as fast as mpmath's."""

import importlib.util
import sys
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import gmpy2
import numpy as np

from support import references

_FAR = 10**7  # MPFR's exponents are bounded, and no float can tell e to this power from a higher one


def _precise():
    return gmpy2.context(precision=references.mp.prec)


def _limited(function):
    return lambda x: function(x if -_FAR < x < _FAR else _FAR if x > 0 else -_FAR)


def _loaded():
    mp = SimpleNamespace(
        **{name: getattr(gmpy2, name) for name in ("log", "sqrt", "tanh", "sign")},
        mpf=gmpy2.mpfr,
        pi=gmpy2.const_pi(),
        exp=_limited(gmpy2.exp),
        sech=_limited(gmpy2.sech),
        ncdf=lambda x: gmpy2.erfc(-x / gmpy2.sqrt(2)) / 2,
        cos_sin=lambda x: gmpy2.sin_cos(x)[::-1],
    )
    spec = importlib.util.spec_from_file_location("references_on_mpfr", references.__file__)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, mpmath=SimpleNamespace(MPContext=lambda: mp)):
        spec.loader.exec_module(module)
    return module


with _precise():
    _REFERENCES = _loaded()


def exact(name, x, orders, **parameters):
    """In float64, one row an order."""
    reference = getattr(_REFERENCES, name)
    with _precise():
        given = {
            key: value if isinstance(value, str | None) else gmpy2.mpfr(value) for key, value in parameters.items()
        }
        return np.array([[*map(float, islice(reference(gmpy2.mpfr(each), **given), orders))] for each in x.tolist()]).T
