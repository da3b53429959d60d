"""The limits that the default number of threads respects."""

import os
import sys

import numpy as np
import pytest
from support.processes import isolated, linux_only, thread_count

import nonlin
from nonlin._backends.cpu import cores


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(cores, "quota", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delitem(sys.modules, "torch", raising=False)


@pytest.mark.parametrize(("value", "count"), [("3", 3), (" 5,2", 5), ("100", 64), ("", 64), ("0", 64), ("many", 64)])
def test_omp_num_threads(many_cores, monkeypatch, value, count):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert nonlin.get_num_threads() == count


def test_a_quota_limits_the_default_but_not_a_choice(many_cores, monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 6)
    nonlin.set_num_threads(9)
    chosen = nonlin.get_num_threads()
    nonlin.set_num_threads(None)
    assert (chosen, nonlin.get_num_threads()) == (9, 6)


def _version_1(group, quota):
    return {f"cpu/{group}cpu.cfs_quota_us": quota, f"cpu/{group}cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, 2),
        ("0::/mine", {"other/cpu.max": "100000 100000"}, None),
        ("4:cpu,cpuacct:/job", _version_1("job/", "400000"), 4),
        ("4:cpu,cpuacct:/as/the/host/names/it", _version_1("", "200000"), 2),
        ("4:cpu:/\n5:memory:/other", _version_1("", "-1") | _version_1("other/", "100000"), None),
        ("nonsense", {"cpu.max": ""}, None),
    ],
)
def test_control_groups(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_count(count, error):
    with pytest.raises(error, match="set_num_threads: count"):
        nonlin.set_num_threads(count)


@linux_only
@isolated
def test_threads_that_really_start():
    x = np.ones(1 << 22, np.float32)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    nonlin.silu(x)
    assert thread_count() == 1
    nonlin.set_num_threads(10**6)
    nonlin.silu(x[:100])
    assert thread_count() == 1, "a small call needs none"
    assert np.all(nonlin.silu(x) == nonlin.silu(x[:1])) and 1 < thread_count() <= 256


@linux_only
@isolated
def test_pytorchs_setting():
    import torch

    torch.set_num_threads(1)
    x, before = torch.ones(1 << 21), thread_count()
    nonlin.silu(x), nonlin.silu(x.numpy())
    assert thread_count() == before
    torch.set_num_threads(3)
    before = thread_count()
    nonlin.set_num_threads(1)
    nonlin.silu(x)
    assert thread_count() == before
    nonlin.set_num_threads(None)
    nonlin.silu(x)
    assert thread_count() == before + 2
