"""The example that plans a Llama on many ranks."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_table_in_the_docs_is_what_it_prints(capsys):
    runpy.run_path(str(ROOT / "examples" / "plan_llama.py"), run_name="__main__")

    plans = capsys.readouterr().out.strip().split("\n\n")
    assert len(plans) == 6
    for plan in plans:
        title, _, *rows = plan.splitlines()
        model, _, ranks, *_ = title.split()
        ddp, sharded, fsdp = (re.split(r"\s\s+", row.strip()) for row in rows)
        cells = model, ranks, fsdp[2], fsdp[1], fsdp[3], ddp[3], sharded[3]
        assert f"| {' | '.join(cells)} |" in (ROOT / "docs/figures/ranks.md").read_text()
