"""`python -m gradweld`."""

import subprocess
import sys

import pytest
import torch

import gradweld as gw
from gradweld.tools import selfcheck
from gradweld.tools.selfcheck import cases, machine, trial


@pytest.mark.lengthy
def test_it_names_the_versions_and_the_back_end_and_exits_with_0():
    command = [sys.executable, "-m", "gradweld"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    for fact in gw.__version__, torch.__version__, "back end llvm", "agree with torch, 0 failed":
        assert fact in done.stdout


def broken(_):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("ours", "shown"),
    [
        (lambda weights: gw.Optimizer(weights, [gw.sgd(lr=0.0101, momentum=0.9)]), "1e-02"),
        (broken, "OSError: no compiler"),
    ],
    ids=["wrong", "raises"],
)
def test_one_bad_case_fails_it_and_the_others_still_run(ours, shown, monkeypatch, capsys):
    (sgd,) = (case for case in cases.CASES if "SGD" in case.name)
    monkeypatch.setattr(selfcheck, "CASES", [sgd._replace(ours=ours), sgd])
    monkeypatch.setattr(machine, "devices", lambda: [torch.device("cpu")])
    monkeypatch.setattr(trial, "_SHAPES", [(5, 3)])

    assert not selfcheck.run()
    output = capsys.readouterr().out
    assert shown in output
    assert "1 agree with torch, 1 failed" in output
