"""The example in which a run meets corrupt batches."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.variant
def test_it_ends_at_its_clean_loss_only_with_the_skip(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["spikes.py", "--steps", "150"])

    runpy.run_path(str(EXAMPLES / "spikes.py"), run_name="__main__")

    printed = capsys.readouterr().out
    clean, corrupt, skipping = map(float, re.findall(r"  (\d\.\d{3})$", printed, re.M))
    assert skipping == pytest.approx(clean, abs=0.01)
    assert corrupt > clean + 0.05
    assert printed.count("skipped step") == 3
