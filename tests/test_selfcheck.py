"""`python -m gradweld`."""

import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import gradweld as gw
from gradweld.tools import selfcheck
from gradweld.tools.selfcheck import cases, full, machine, trial
from gradweld.tools.selfcheck.parts.__main__ import judged

CPU = torch.device("cpu")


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
    monkeypatch.setattr(cases, "CASES", [sgd._replace(ours=ours), sgd])
    monkeypatch.setattr(trial, "_SHAPES", [(5, 3)])

    assert not selfcheck.run([CPU])
    output = capsys.readouterr().out
    assert shown in output
    assert "1 agree with torch, 1 failed" in output


@pytest.mark.parametrize(("name", "captures"), [("triton", True), ("torch", False)])
def test_it_captures_a_graph_only_with_triton(name, captures, monkeypatch):
    monkeypatch.setattr(machine, "backend", lambda _: name)

    assert any(case.in_graph for case in cases.cases_for(torch.device("cuda"))) == captures


def full_check(folder, *arguments):
    command = [sys.executable, "-m", "gradweld", "--device", "cpu", "--full", *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.variant
def test_the_full_check_passes_on_a_cpu(tmp_path):
    done = full_check(tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = tmp_path.iterdir()
    parts = json.loads(path.read_text())["parts"]
    assert list(parts) == list(full.LIMITS)
    ran = {name for name in parts for check in parts[name]["checks"] if check["status"] == "passed"}
    assert ran == parts.keys() - {"graphs", *["trainer"] * (not find_spec("transformers"))}
    assert parts["kernels"]["checks"][0]["kernel 2 GB/s"] > 0


@pytest.mark.lengthy
def test_the_full_check_overwrites_no_file(tmp_path):
    (path := tmp_path / "mine.json").write_text("mine")

    done = full_check(tmp_path, "--json", path.name)

    assert (done.returncode, path.read_text()) == (2, "mine")
    assert "File exists" in done.stderr


def test_a_part_that_crashes_or_hangs_keeps_its_checks_and_the_next_still_runs(
    tmp_path, monkeypatch
):
    report, line = tmp_path / "report.json", json.dumps({"name": "first", "status": "passed"})
    endings = {
        "crashes": "print('its last words'); sys.exit(3)",
        "hangs": "time.sleep(60)",
        "reads": f"assert 'hangs' in open({str(report)!r}).read()",
    }

    def command(name, device, found):
        start = f"import sys, time; print({line!r}, file=open({str(found)!r}, 'a'), flush=True)"
        return [sys.executable, "-c", f"{start}; {endings[name]}"]

    monkeypatch.setattr(full, "_command", command)
    monkeypatch.setattr(full, "LIMITS", {"crashes": 60, "hangs": 3, "reads": 60})

    assert not full.run(list(endings), CPU, report)
    parts = json.loads(report.read_text())["parts"]
    assert [part["status"] for part in parts.values()] == ["crashed", "timed out", "passed"]
    assert all(part["checks"] == [json.loads(line)] for part in parts.values())
    assert "its last words" in parts["crashes"]["output"]


@pytest.mark.parametrize(
    ("error", "status"), [(1e-4, "passed"), (1e-2, "failed"), (math.nan, "failed")]
)
def test_a_check_passes_only_within_its_limit(error, status):
    found = judged(lambda: {"error": error, "limit": 1e-3})

    assert json.loads(json.dumps(found, allow_nan=False))["status"] == status
