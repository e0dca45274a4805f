"""The example that trains a convolutional net with a mean teacher."""

import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "mean_teacher.py"


@pytest.fixture
def accuracies(monkeypatch, capsys):
    """Runs it, and gives the student's and the teacher's by method."""
    pytest.importorskip("sklearn")
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        rows = re.findall(r"^([a-z ]+?) +([\d.]+)% ± \S+ +([\d.]+)%", capsys.readouterr().out, re.M)
        return {method: (float(student), float(teacher)) for method, student, teacher in rows}

    return run


def test_the_teacher_learns_without_ever_being_trained(accuracies):
    found = accuracies("--steps", "20", "--seeds", "2")

    assert list(found) == ["labels alone", "mean teacher"]
    assert found["mean teacher"][1] > 50


@pytest.mark.slow
def test_the_unlabelled_images_help(accuracies):
    found = accuracies()

    assert found["mean teacher"][1] > found["labels alone"][1] + 2
