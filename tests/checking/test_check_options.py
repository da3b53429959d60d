"""A static option may be given as a list, as in a call."""

import nonlin
from nonlin._cli import main

SOURCE = """
import nonlin

@nonlin.activation(static=("line",))
def f(x, line=(1, 2)):
    return line[0] * x + line[1]
"""


def test_check_takes_a_list():
    f = nonlin.activation(static=("line",))(lambda x, line=(1, 2): line[0] * x + line[1])
    with_list, with_tuple = (nonlin.check(f, dtypes="float32", samples=16, line=line) for line in ([3, 4], (3, 4)))
    assert with_list.ok
    assert with_list.errors == with_tuple.errors


def test_show_takes_a_list(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own change to the path is undone
    (path := tmp_path / "line.py").write_text(SOURCE)
    shown = []
    for line in ("[3, 4]", "(3, 4)"):
        assert main(["show", f"{path}:f", "--set", f"line={line}"]) == 0
        shown.append(capsys.readouterr().out)
    assert shown[0] == shown[1]
