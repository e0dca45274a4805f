"""Checkpoints that a release wrote must load, and go on as they did then, on any processor."""

import pytest
import torch

import gradweld as gw
from gradweld.recipe.stages import Rule
from tests.models import assert_identical, assert_same_change, flat
from tests.released import upgrades, write
from tests.released.runs import AFTER, BEFORE, FOLDER, FOLDER_2, RUNS, RUNS_2, outcome


def load(name):
    return torch.load((FOLDER if name in RUNS else FOLDER_2) / f"{name}.pt", weights_only=True)


def resumed(name, backend="auto"):
    saved = load(name)
    parameters, opt = (RUNS | RUNS_2)[name].build(saved["weights"], backend)
    assert opt.load_state_dict(saved["optimizer"]) == ([], [])
    return saved, parameters, opt


@pytest.mark.parametrize("name", RUNS | RUNS_2)
def test_it_goes_on_as_it_did(name):
    saved, parameters, opt = resumed(name)
    run, expected = (RUNS | RUNS_2)[name], saved["later"]
    assert_identical(opt.state_dict()["state"], saved["optimizer"]["state"])

    run.train(parameters, opt, range(BEFORE, BEFORE + AFTER))

    found = outcome(parameters, opt)
    assert found.keys() == expected.keys()
    assert found["counts"] == upgrades.counts(name, saved["optimizer"], expected)
    for key in expected.keys() - {"counts"}:
        assert_same_change(found[key], expected[key], flat(saved["weights"]), run.tolerance)


@pytest.mark.parametrize("name", ["exact_bf16", "exact_fp16"])
def test_the_low_bits_of_a_weight_mean_what_they_did(name):
    saved, parameters, _ = resumed(name)
    master, master_opt = RUNS["adamw"].build(RUNS["adamw"].first_weights())
    RUNS["adamw"].train(master, master_opt, range(BEFORE))
    # A rule that shows the full weight: its momentum is the gradient, 0, plus the weight.
    probe = gw.Optimizer(
        parameters, [gw.sgd(lr=0.0, momentum=0.5, weight_decay=1.0)], rounding="exact"
    )
    probe.load_state_dict(saved["optimizer"], strict=False)
    for p in parameters.values():
        probe.state[p]["step"].zero_()
        p.grad = torch.zeros_like(p)

    probe.step()

    full = [probe.state[p]["momentum_buffer"] for p in parameters.values()]
    assert_same_change(full, master, flat(RUNS[name].first_weights()))


def test_every_file_has_its_run_and_every_rule_a_file():
    assert {path.stem for path in FOLDER.iterdir()} == RUNS.keys()
    assert {path.stem for path in FOLDER_2.iterdir()} == RUNS_2.keys()
    for prefix, module in {"": gw, "compat.": gw.compat}.items():
        rules = {
            prefix + name for name in module.__all__ if isinstance(getattr(module, name), Rule)
        }
        assert rules <= {*RUNS, *RUNS_2}, "add a run, and then run python -m tests.released.write"


def test_the_writer_never_overwrites(tmp_path):
    (tmp_path / "sgd.pt").write_text("released")

    write.write_checkpoints(tmp_path, {name: RUNS[name] for name in ("sgd", "adamw")})

    assert (tmp_path / "sgd.pt").read_text() == "released"
    assert torch.load(tmp_path / "adamw.pt", weights_only=True).keys() == load("adamw").keys()
