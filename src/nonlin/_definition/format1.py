"""Stored format 1, which release 0.1.0 wrote, upgraded to records.

Those files name private things, which have to stay where they are:

    _definition.pickling    _restored, _Sealed
    _definition.parcel      Parcel, _empty_function, _fill_function
    _definition.formula     Variant, RUNTIME
    _definition.activation  Activation
    _ir.expr                _from_table
    _ir.tracing             Requirement
    _kernels.op             Op

The classes only carry the old contents here, so their fields may change. `Variant` must remain a tuple that can be made
of three values, `Requirement` one of two, and `Op` must have a `__dict__`.
"""

from typing import Any

from nonlin._definition.records import Key, Record, plain, plain_expressions, plain_signature


def _trace(selectors: Key, variant: Any) -> Record:
    op, data, draws = vars(variant[0]), variant[1], variant[2]
    requirements = [(each[0], each[1]) for each in op["requirements"]]
    return plain_expressions(op["inputs"], op["outputs"], requirements, draws) | {
        "selectors": plain(selectors),
        "lengths": (),
        "vectors": (),
        "data": len(data),
        "axes": op["axes"],
        "tuple": False,
    }


def upgraded(token: bytes, options: dict[str, Any], traces: dict[Key, Any]) -> Record:
    sealed = vars(options["function"])
    parcel = vars(sealed["_parcel"])
    return {
        "token": token,
        "function": {
            "name": sealed["__name__"],
            "doc": sealed["__doc__"],
            "parameters": plain_signature(sealed["__signature__"]),
            "parcel": {
                "format": 1,
                "python": parcel["_magic"],
                "contents": parcel["_contents"],
                "fault": parcel["_fault"],
            },
        },
        "name": options["name"],
        "inputs": options["data_count"],
        "save": options["save"],
        "integers": options["integers"],
        "channelwise": options["channelwise"],
        "examples": plain(dict(options["examples"])),
        "traces": [_trace(key[:-1], variant) for key, variant in traces.items() if not key[-1]],
    }
