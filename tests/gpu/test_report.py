"""tools/gpu_report.py, in Triton's interpreter."""

import copy
import importlib
import json
import shutil
import sys
import time
from contextlib import closing, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import optional
from support.processes import ROOT, linux_only, run

optional.triton()
pytestmark = linux_only

SCRIPT, PAGE, DATA = ROOT / "tools/gpu_report.py", ROOT / "docs/gpu.md", ROOT / "docs/data/gpu.json"

TROUBLE = """
import os, time
import nonlin
from gpu_reporting import Section

def measure(item, settings):
    if item["does"] == "raise":
        raise ZeroDivisionError("on purpose")
    if item["does"] == "crash":
        os._exit(9)
    if item["does"] == "hang":
        time.sleep(600)
    return {"file": nonlin.__file__, "wrong": "on purpose" if item["does"] == "disagree" else None}

DOES = ("raise", "crash", "hang", "disagree", "work")
SECTION = Section("Trouble", lambda settings: [{"does": each} for each in DOES], measure, lambda _: "Text.", limit=1)
"""


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"gpu_reporting{name}")


@pytest.fixture
def page(tmp_path):
    return shutil.copyfile(PAGE, tmp_path / "gpu.md")


def report_script(*arguments, **options):
    return run([sys.executable, SCRIPT, *arguments], check=False, **options)


def test_the_page_is_current(tool, page):
    tool(".page").rewrite(page, json.loads(DATA.read_text(encoding="utf-8")) if DATA.exists() else None)
    text = PAGE.read_text(encoding="utf-8")
    assert page.read_text(encoding="utf-8") == text, "run python tools/gpu_report.py --page-only"
    assert ("Nothing has run on a GPU" in text) != DATA.exists()


def test_a_run_goes_on_past_failures_and_never_passes_for_a_gpus(tool, page, tmp_path, monkeypatch):
    import_module("transformers")
    (tmp_path / "extra").mkdir()
    (tmp_path / "extra/trouble.py").write_text(TROUBLE)
    path, before = tmp_path / "report.json", page.read_bytes()
    done = report_script(
        *("--interpreter", "--json", path, "--page", page, "--workers", 1, "--no-compile"),
        *("--sections", "extra.trouble", *tool("").SECTIONS, "--functions", "prelu", "--models", "pinn"),
        env={"PYTHONPATH": tmp_path},
        cwd=tmp_path,
    )
    assert done.returncode == 1 and "no GPU figures" in done.stdout, done.stdout + done.stderr
    report = json.loads(path.read_text(encoding="utf-8"))
    sections = dict(report["sections"])
    trouble = sections.pop("extra.trouble")
    assert [row["status"] for row in trouble] == ["error", "crash", "timeout", "wrong", "ok"]
    assert trouble[0]["error"] == "ZeroDivisionError: on purpose" and "status 9" in trouble[1]["error"]
    assert trouble[-1]["figures"]["file"] == str(ROOT / "src/nonlin/__init__.py")
    assert {row["status"] for rows in sections.values() for row in rows} == {"ok"}, done.stdout

    assert sections["bits"][0]["figures"]["compared"] == {"values": 512, "gradients": 512, "sums": 16}
    assert all({"nonlin", "pytorch"} <= set(row["figures"]["microseconds"]) for row in sections["host"])
    assert [row["figures"]["bytes"] for row in sections["bandwidth"]] == [2 * 2048 + 64, 5 * 2048 + 3 * 64]
    assert sections["formulas"][0]["figures"]["difference"] < 1e-6
    assert sections["layers"][0]["figures"]["launches"] == 3 and 0 < sections["layers"][0]["figures"]["error"] < 1
    model = sections["training"][0]["figures"]
    assert 0 < model["patched"]["launches"] < model["recompute"]["launches"]
    assert 0 == model["eager"]["gradient_difference"] < model["patched"]["gradient_difference"] < 1e-4

    refused = report_script("--page-only", "--json", path, "--page", page)
    assert refused.returncode == 2 and "a GPU's figures only" in refused.stderr
    assert page.read_bytes() == before

    monkeypatch.syspath_prepend(tmp_path)
    relabelled = copy.deepcopy(report) | {"interpreted": False}
    relabelled["machine"]["gpu"] = "Imagined GPU"
    relabelled["sections"]["host"][1] = {"item": sections["host"][1]["item"], "status": "not reached"}
    tool(".page").rewrite(page, relabelled)
    text = page.read_text(encoding="utf-8")
    assert "from one Imagined GPU" in text and "nothing has run" not in text.lower()
    assert "13 succeeded, 4 failed and 1 were not reached" in text and "| no result | no result |" in text
    assert "**Failed:** hang: `no end after 1 s`" in text and "| bfloat16 | 1 | 0 of 1,248 |" in text


def test_the_interpreter_cannot_write_the_gpus_json():
    done = report_script("--interpreter")
    assert done.returncode == 2 and "needs a --json of its own" in done.stderr


def test_the_deadline_ends_a_job_within_its_limit(tool, tmp_path, monkeypatch):
    (tmp_path / "napping.py").write_text("import time\ndef nap(item, settings):\n    time.sleep(item['seconds'])\n")
    monkeypatch.syspath_prepend(tmp_path)
    workers, nap = tool(".workers"), importlib.import_module("napping").nap
    quick, slow = (workers.Job(nap, {"seconds": each}, 600) for each in (0, 600))
    with closing(workers.Pool(tool("").Settings(True, (), (), ()))) as pool:
        assert len(list(pool.run([quick], 1, time.monotonic() + 300))) == 1
        process, start = pool._idle[0].process, time.monotonic()
        assert [number for number, _ in pool.run([quick, slow, quick], 1, start + 1.5)] == [0]
        assert time.monotonic() - start < 10 and not process.is_alive()


def test_a_wrong_bit_is_found(tool, gpu, monkeypatch):
    bits = tool(".bits")
    to_numpy = bits._to_numpy

    def with_a_flipped_bit(tensor, dtype):
        array = to_numpy(tensor, dtype).copy()
        array.view(np.uint32).flat[3] ^= 1 if array.ndim == 3 else 1 << 20
        return array

    monkeypatch.setattr(bits, "_to_numpy", with_a_flipped_bit)
    settings = tool("").Settings(gpu.device == "cpu", (), (), ())
    figures = bits.measure({"function": "prelu", "dtype": "float32", "layout": "contiguous"}, settings)
    assert figures["wrong"] == "1 values and 1 gradients and 1 sums differ from the CPU's"
    assert figures["examples"][0]["at"] == (0, 0, 3)


def test_another_backend_does_not_pass_for_the_kernels(tool):
    """Outside a worker, CPU tensors take the CPU backend."""
    item = {"function": "relu", "dtype": "float32", "mode": "forward"}
    with pytest.raises(RuntimeError, match="launched no Triton kernel"):
        tool(".host").measure(item, tool("").Settings(True, (), (), ()))


def test_a_share_is_of_the_copys_bytes_a_second(tool):
    figures = {"bytes": 600, "copy_bytes": 400, "microseconds": {"copy": 2.0, "nonlin": 4.0}}
    assert tool(".bandwidth").share(figures, "nonlin") == 0.75


@pytest.mark.parametrize(
    ("check", "finished", "wrong"),
    [
        ("CUDA graph", False, "a replay differs from a plain call"),
        ("side stream", True, "the host waited for the device"),
        ("side stream", False, None),
    ],
)
def test_the_checks_of_streams_against_a_stand_in(tool, monkeypatch, check, finished, wrong):
    """It has torch.cuda's signatures, and runs everything at once. So its graphs record nothing."""
    streams = tool(".streams")
    names = ("Stream", "CUDAGraph", "graph", "stream", "synchronize", "_sleep")
    cuda = SimpleNamespace(**{name: mock.create_autospec(getattr(torch.cuda, name)) for name in names})
    cuda.Stream = lambda: SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: finished))
    cuda.stream.return_value = cuda.graph.return_value = nullcontext()
    monkeypatch.setattr(streams, "torch", SimpleNamespace(cuda=cuda, equal=torch.equal))
    monkeypatch.setattr(streams.device, "launching", nullcontext)
    item = {"function": "snake", "check": check}
    figures = streams.measure(item, tool("").Settings(True, (), (), ()))
    assert figures == {"wrong": wrong}
    assert f" {wrong or 'passes'} |" in streams.render([(item, figures)])
