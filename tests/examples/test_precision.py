"""The example that compares the loss in 16 bits with fp32's."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_short_run_reports_each_variant(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["precision.py", "--steps", "2", "--seeds", "1"])
    monkeypatch.setattr("corpus.MAX_HELD_OUT", 8)

    runpy.run_path(str(EXAMPLES / "precision.py"), run_name="__main__")

    losses = [
        float(x) for x in re.findall(r"([\d.]+) +[+-][\d.]+%$", capsys.readouterr().out, re.M)
    ]
    assert losses == pytest.approx([losses[0]] * 6, rel=0.01)
    assert losses[0] < 5.5
