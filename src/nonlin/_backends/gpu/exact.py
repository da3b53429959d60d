"""The float32 operations that some Triton gets wrong on some GPU, each with a form that is exact there.

A kernel calls them by name, so its text is the same for every target.
"""

# For each name, its parameters and Triton's own form. `a / b` and `tl.sqrt` would be approximate.
PLAIN = {
    "multiply": ("a, b", "a * b"),
    "divide": ("a, b", "tl.div_rn(a, b)"),
    "sqrt": ("a", "tl.sqrt_rn(a)"),
    "floor": ("a", "tl.floor(a)"),
}

_PTX = {"multiply": "mul.rn.f32", "divide": "div.rn.f32", "sqrt": "sqrt.rn.f32", "floor": "cvt.rmi.f32.f32"}


def _as_ptx(name: str) -> tuple[str, str]:
    parameters = PLAIN[name][0]
    count = len(parameters.split(","))
    instruction = f"{_PTX[name]} {', '.join(f'${k}' for k in range(count + 1))};"
    return parameters, (
        f"tl.inline_asm_elementwise('{instruction}', '=f{',f' * count}', [{parameters}], tl.float32, True, 1)"
    )


def forms(backend: str, architecture: int | str, triton: tuple[int, ...]) -> dict[str, tuple[str, str]]:
    """As `PLAIN`, for a target and a version of Triton."""
    chosen = dict(PLAIN)
    if backend == "cuda" and triton < (3, 6):
        # These come from libdevice, which flushes subnormals where Triton lacks the option `enable_reflect_ftz`.
        chosen |= {name: _as_ptx(name) for name in ("divide", "sqrt", "floor")}
    if backend == "cuda" and int(architecture) >= 100:
        # LLVM pairs float32 operations on these GPUs, and ptxas 12.9 fuses mul.rn.f32x2 with add.rn.f32x2 whatever it
        # is told. An inline product is never paired.
        chosen["multiply"] = _as_ptx("multiply")
    if backend == "hip" and triton < (3, 7):
        # Triton refines v_rsq_f32 without first scaling a small argument, which that instruction needs. A root that is
        # rounded to 53 bits and then to 24 is rounded correctly.
        chosen["sqrt"] = "a", "tl.sqrt(a.to(tl.float64)).to(tl.float32)"
    return chosen
