"""A sample of kernels, compiled ahead of time. tools/compile_gpu.py does the whole catalog."""

import re
from importlib import import_module

import pytest
from support import optional
from support.internals import op_of

import nonlin
from nonlin import math as m
from nonlin._backends.gpu import exact, listing
from nonlin._backends.gpu.plan import Plan
from nonlin._cli import show
from nonlin._definition.formula import RUNTIME
from nonlin._kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from nonlin._kernels.layout import NUMBER, dense
from nonlin._kernels.op import vjp
from nonlin._kernels.saving import preset

optional.triton()
audit = import_module("nonlin._backends.gpu.audit")
compiler = import_module("nonlin._backends.gpu.compiler")
pytestmark = pytest.mark.usefixtures("triton_cache_apart")


def need_a_linker_for(target):
    """Triton 3.4 links AMD's code with ROCm's ld.lld, and later versions with a linker of their own."""
    from triton.backends.amd.compiler import HIPBackend

    if target == "gfx942" and hasattr(HIPBackend, "path_to_rocm_lld"):
        try:
            HIPBackend.path_to_rocm_lld()
        except Exception as error:
            pytest.skip(str(error))


def array(dtype, *shape):
    return dense(dtype, shape, range(len(shape)))


def launch(op, *operands):
    return Plan(op, operands).launches[-1]


@nonlin.activation
def rough(x):
    """The operations that Triton approximates, or takes from libdevice, unless it is told not to."""
    return m.floor(x) / m.sqrt(x) * x + 3


@nonlin.activation
def unfused(x):
    """In 16 bits, LLVM makes pairs of these products and sums for sm_100."""
    return (x * x + 3) + (m.fma(x, x + 2, -0.0) + 5)


def samples():
    snake, mask = vjp(op_of(nonlin.snake), (0, 1)), preset(op_of(nonlin.leaky_relu), (0,), "mask")
    packed = nonlin.reglu._formula.variant((RUNTIME, None)).op
    return {
        "float32": listing.typical_launch(op_of(rough), FLOAT32),
        "float64": listing.typical_launch(op_of(rough), FLOAT64),
        "product and sum": listing.typical_launch(op_of(unfused), BFLOAT16),
        "packed": listing.typical_launch(vjp(packed, (0,)), FLOAT16),
        "mask, ragged": launch(mask.forward, array(BFLOAT16, 100_001), NUMBER),
        "row sums": launch(snake, array(FLOAT32, 8, 64, 4096), array(FLOAT32, 64, 1), array(FLOAT32, 8, 64, 4096)),
    }


@pytest.mark.parametrize("target", listing.TARGETS)
@pytest.mark.parametrize("name", samples())
def test_wide_exact_and_without_spills(name, target):
    need_a_linker_for(target)
    assert audit.faults(listing.compile_for(samples()[name], target)) == []


def test_column_sums_with_64_bit_indices_compile():
    x = array(BFLOAT16, 2**24, 512)
    sums = launch(vjp(op_of(nonlin.prelu), (0, 1)), x, array(FLOAT32, 512), x)
    assert sums.tiling.huge
    assert audit.faults(listing.compile_for(sums, "sm_90")) == []


def test_the_audit_finds_faults():
    sample = listing.typical_launch(op_of(rough), FLOAT32)
    sample.source = sample.source._replace(text=sample.source.text.replace("= sqrt(", "= tl.sqrt("))
    found = audit.faults(listing.compile_for(sample, "sm_90", misaligned=[0]))
    assert "no 16-byte ld" in found and "inexact: .approx" in found
    assert "no 16-byte st" not in found


def test_the_audit_finds_flushing(monkeypatch):
    monkeypatch.setitem(compiler._OPTIONS, "enable_reflect_ftz", True)
    monkeypatch.setattr(exact, "forms", lambda *target: exact.PLAIN)
    assert "inexact: .ftz" in audit.faults(listing.compile_for(samples()["float32"], "sm_90"))


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_the_audit_finds_a_contraction_that_only_the_sass_shows(target, monkeypatch):
    """LLVM cannot fuse an inline product, and ptxas may fuse one that names no rounding."""
    monkeypatch.setitem(compiler._OPTIONS, "enable_fp_fusion", True)
    monkeypatch.setitem(exact._PTX, "multiply", "mul.f32")
    monkeypatch.setitem(exact.PLAIN, "multiply", exact._as_ptx("multiply"))
    kernel = listing.compile_for(samples()["float32"], target)
    assert "fma." not in kernel.asm["ptx"]
    assert "8 contractions" in audit.faults(kernel)


@pytest.mark.parametrize("name", exact.PLAIN)
def test_inline_ptx_is_the_instruction_that_triton_would_choose(name, monkeypatch):
    """The interpreter cannot run it, so no test of bits sees it without a GPU."""

    def arithmetic(forms):
        monkeypatch.setattr(exact, "forms", lambda *target: forms)
        ptx = listing.compile_for(samples()["float32"], "sm_90").asm["ptx"].replace(".ftz", "")
        return sorted(re.findall(r"\b(?:mul|div|sqrt|cvt)\.\S*f32", ptx))

    assert arithmetic(exact.PLAIN | {name: exact._as_ptx(name)}) == arithmetic(exact.PLAIN) != []


@pytest.mark.parametrize(
    ("name", "backward", "dtype", "fewest"),
    [("relu", False, BFLOAT16, 2), ("silu", False, BFLOAT16, 20), ("gelu", True, FLOAT32, 35)],
)
def test_instructions_are_within_the_budget(name, backward, dtype, fewest):
    op = op_of(nonlin.catalog()[name])
    sample = listing.typical_launch(vjp(op, (0,)) if backward else op, dtype)
    kernel = listing.compile_for(sample, "sm_90")
    assert audit.budget(sample.tiling) == 10 * dtype.size * (2 + backward)
    assert fewest < audit.instructions_an_element(kernel, sample.tiling) <= audit.budget(sample.tiling)
    path = audit.usual_path(kernel)
    assert path.count("STG.E.128") == sample.tiling.parts and audit.faults(kernel) == []
    assert not any(opcode.startswith("CALL") for opcode in path)


@pytest.mark.parametrize("target", listing.TARGETS)
def test_assembly_is_the_kernels_code_alone(target):
    need_a_linker_for(target)
    code = listing.assembly(op_of(rough), FLOAT32, target)
    if target == "gfx942":
        assert "gfx942" in code and "s_endpgm" in code
    else:
        assert f".target {target}" in code and "div.rn.f32" in code and code.count("{") == code.count("}")
    assert not re.search(r"\.loc\s|\.debug_", code)


def test_show_offers_every_target():
    assert tuple(listing.TARGETS) == show._GPUS
    with pytest.raises(ValueError, match="sm_80, sm_90, sm_100, gfx942, got 'sm_9'"):
        listing.assembly(op_of(rough), FLOAT32, "sm_9")


def test_nothing_that_a_user_wrote_reaches_the_source():
    @nonlin.activation(name="secret_name\nimport os")
    def secret_function(secret_x, secret_scale=2.0, secret_mode="secret_string"):
        """secret_docstring"""
        return secret_scale * m.tanh(secret_x)

    for op in (op_of(secret_function), vjp(op_of(secret_function), (0, 1))):
        assert "secret" not in repr(listing.typical_launch(op, FLOAT32, [1]).source)


def test_sizes_and_numbers_are_not_compiled_in():
    def kernels(op, layouts):
        return {each.source for operands in layouts for each in Plan(op, operands).launches}

    assert len(kernels(op_of(nonlin.elu), [(array(FLOAT32, n), NUMBER) for n in range(1, 3000, 7)])) == 2
    images = [(array(FLOAT32, 2 + n % 3, n, n, n + 1), array(FLOAT32, n, 1, 1)) for n in range(2, 70)]
    assert len(kernels(op_of(nonlin.prelu), images)) <= 3
    assert len(kernels(vjp(op_of(nonlin.prelu), (0, 1)), [(x, slope, x) for x, slope in images])) <= 8
