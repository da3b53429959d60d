"""The figures and charts in the README and the docs are those of the benchmarks' JSON."""

import importlib
import json
import math
import re

import pytest
from support.processes import ROOT

ADVICE = "run python tools/report_performance.py"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def stale(tool):
    section = tool("generated").section
    return {
        (page.name, name) for (page, name), text in tool("reporting").sections().items() if section(page, name) != text
    }


def stale_charts(tool):
    digests = tool("reporting.charts").digests()
    return [path.name for path, digest in digests.items() if f"Description\0{digest}".encode() not in path.read_bytes()]


def test_no_figure_has_drifted(tool):
    assert not stale(tool), ADVICE
    assert not stale_charts(tool), ADVICE


def test_a_new_measurement_would_be_noticed(tool, monkeypatch, tmp_path):
    runs = tool("reporting.runs")
    path_of, changed = runs.path_of, tmp_path / "models.json"
    results = runs.results("models")
    results["resnet"]["backend"]["peak_mib"] *= 2
    changed.write_text(json.dumps(results))
    monkeypatch.setattr(runs, "path_of", lambda run: changed if run == "models" else path_of(run))
    assert stale(tool) == {("README.md", "gain"), ("README.md", "ways"), ("model-performance.md", "memory")}
    assert stale_charts(tool) == ["models.png"]


def test_the_headline_is_the_geometric_mean_of_all_models():
    models = json.loads((ROOT / "benchmarks/models.json").read_text()).values()
    peak = math.prod(each["backend"]["peak_mib"] / each["eager"]["peak_mib"] for each in models) ** (1 / len(models))
    speed = math.prod(each["backend"]["step"]["speedup"] for each in models) ** (1 / len(models))
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    found = re.search(r"Over (\d+) models .*? \*\*(\d+)% of .*? \*\*([\d.]+)× as fast", readme).groups()
    assert found == (str(len(models)), f"{100 * peak:.0f}", f"{speed:.2f}")
