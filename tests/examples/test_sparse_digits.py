"""The example that trains sparse networks on scikit-learn's digits."""

import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "sparse_digits.py"


def test_a_short_run_reports_each_method(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--steps", "80", "--seeds", "2"])

    runpy.run_path(str(SCRIPT), run_name="__main__")

    rows = re.findall(r"^(\w+) +([\d,]+) +([\d.]+)% ± [\d.]+", capsys.readouterr().out, re.M)
    methods, weights, accuracies = zip(*rows, strict=True)
    dense, *sparse = (int(count.replace(",", "")) for count in weights)
    assert methods == ("dense", "static", "SET", "RigL")
    assert (dense, sparse[0]) == (8832, 410 + 410 + 64)
    # A grown weight stays 0 until it gets a gradient.
    assert max(sparse) == sparse[0]
    assert min(map(float, accuracies)) > 20
