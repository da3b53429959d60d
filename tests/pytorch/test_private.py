"""PyTorch's versions, and its private interfaces: each is in one module, is probed, and can be done without."""

import ast
import os
import re
import sys

import pytest
import torch
from support.processes import ROOT, python

from nonlin._frontends.torch import private

SOURCE = ROOT / "src" / "nonlin"
PRIVATE = SOURCE / "_frontends" / "torch" / "private.py"
PROBES = {
    node.name: ast.unparse(node.decorator_list[0].func)
    for node in ast.parse(PRIVATE.read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and node.decorator_list and "_probed" in ast.unparse(node.decorator_list[0])
}

TRAINING = """
import copy, torch, nonlin, nonlin.torch
from torch import nn
from nonlin._frontends.torch import private
from nonlin.torch._compiling import running
from support.modules import kernels_in, saved_bytes

running.SMALLEST = 2
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.ReLU6(inplace=True), nn.Linear(32, 1))
twin, x = copy.deepcopy(model), torch.randn(10, 8)
assert len(nonlin.torch.patch(twin, recompute=True).replaced) == 2
for rows in (x, x, x[::2], x[::2], x[:3]):
    assert kernels_in(twin(rows)) == 2
    torch.testing.assert_close(*(torch.autograd.grad(each(rows).sum(), each[0].weight) for each in (twin, model)))
assert saved_bytes(twin, lambda: twin(x)) < saved_bytes(model, lambda: model(x)) * 0.7
torch.testing.assert_close(*(torch.func.hessian(each)(x[0]) for each in (nonlin.gelu, nn.GELU())))
print(*sorted(private.FALLBACKS))
"""


def fallbacks_after(setup, forced=None):
    return python(setup + TRAINING, env={"NONLIN_TORCH_FALLBACKS": forced}).stdout.split()


def test_this_pytorch_passes_every_probe():
    """A probe that fails by a fault of its own would only make calls slower, which no other test sees."""
    for name, kind in PROBES.items():
        if kind == "_probed_when_needed" and (name != "current_stream" or torch.cuda.is_available()):
            getattr(private, name)(*[0] * (name == "current_stream"))
    if os.environ.get("NONLIN_TORCH_FALLBACKS") == "all":
        assert set(private.FALLBACKS) >= set(PROBES) - {"current_stream"}
    else:
        assert private.FALLBACKS == {}


def test_a_model_trains_on_the_fallbacks_alone():
    assert fallbacks_after("", "all") == sorted({*(k for k, kind in PROBES.items() if kind == "_probed"), "levels"})


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, kind in PROBES.items() if kind == "_probed"])
def test_each_fallback_works_beside_the_private_interfaces(name):
    assert fallbacks_after("", name) == [name]


def test_an_interface_that_is_gone_or_has_changed_is_noticed():
    setup = """
import torch, torch._dynamo
guards, frames = torch._C._dynamo.guards, torch._C._dynamo.eval_frame
class Careless:
    def __init__(self, x, **options): self.check = lambda y, size=x.numel(): y.numel() == size
guards.TensorGuards = Careless
guards._empty_strided_cpu = lambda shape, strides, dtype: torch.empty(shape, dtype=dtype)
frames.set_code_exec_strategy = lambda code, strategy: None
del torch._C._autograd._get_creation_meta
torch._C._autograd._top_saved_tensors_default_hooks = lambda ignore_is_tracing: None
"""
    assert fallbacks_after(setup) == ["empty_on_cpu", "frames", "guards", "is_writable_view", "saving"]


def test_probes_are_blind_to_the_modes_of_the_first_call():
    code = """
        import torch, nonlin
        from torch.autograd import forward_ad
        from torch.utils.flop_counter import FlopCounterMode
        x, saved, counting = torch.ones(2, 3), [], FlopCounterMode(display=False)
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x)
        with forward_ad.dual_level(), torch.inference_mode(), torch.device("meta"), hooks, counting:
            assert torch.vmap(nonlin.relu)(x).equal(x)
        from nonlin._frontends.torch import private
        assert not private.FALLBACKS and not saved, private.FALLBACKS
    """
    python(code, env={"NONLIN_TORCH_FALLBACKS": None})


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these start no thread then, so all fall back")
def test_probes_run_after_the_main_thread_has_ended():
    code = """
        import threading, torch
        def work():
            threading.main_thread().join()
            from nonlin._frontends.torch import private
            print(private.FALLBACKS)
        threading.Thread(target=work).start()
    """
    assert python(code, env={"NONLIN_TORCH_FALLBACKS": None}).stdout == "{}\n"


def test_an_old_pytorch_gets_one_clear_error_and_leaves_numpy_alone():
    python("""
        import sys, types, numpy, pytest, nonlin
        old = sys.modules["torch"] = types.ModuleType("torch")
        old.__version__, old.Tensor, old.get_num_threads = "2.7.1+cu126", type("Tensor", (), {}), lambda: 1
        sys.modules["torch._dynamo"] = types.ModuleType("torch._dynamo")
        assert nonlin.relu(numpy.ones(3)).sum() == 3
        for use in (lambda: __import__("nonlin.torch"), lambda: nonlin.relu(old.Tensor())) * 2:
            with pytest.raises(ImportError, match=r"^nonlin needs PyTorch 2.8 or later, got 2.7.1"):
                use()
    """)


def test_the_floor_is_the_one_that_pip_is_told():
    from nonlin._frontends.torch import _OLDEST

    declared = re.findall(r"torch>=(\d+)\.(\d+)", (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert {tuple(map(int, each)) for each in declared} == {_OLDEST}


def private_names(file):
    """Those that the file imports from PyTorch, and the attributes with one underscore that nonlin does not define."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{each.name}".strip(".") for each in node.names]
            yield from (part for path in paths if path.startswith("torch.") for part in path.split("."))


def test_no_other_module_touches_a_private_interface():
    sources = {file: file.read_text(encoding="utf-8") for file in SOURCE.rglob("*.py") if file != PRIVATE}
    users = [file for file, text in sources.items() if re.search(r"^ *(import|from) torch\b", text, re.MULTILINE)]
    defined = re.findall(r"(?:self\.|^ +(?=\w+:))(_\w+)", "\n".join(sources.values()), re.MULTILINE)
    own = {*defined, "_replace", "_getframe"}
    assert {"_C", "_base", "_version", "_modules"} <= {*private_names(PRIVATE)} - own
    found = {(f.name, name) for f in users for name in private_names(f) if re.match("_[^_]", name) and name not in own}
    assert not found
