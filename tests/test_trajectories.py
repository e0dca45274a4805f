"""Runs recorded from other systems, and the tool that replays them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradweld as gw
from tests.replay.__main__ import main
from tests.replay.config import Translation
from tests.replay.run import problem_in, replay

FOLDER = Path(__file__).parent / "trajectories"
PATHS = sorted(FOLDER.glob("*.json"))


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


@pytest.fixture
def problem(tmp_path):
    def problem(record):
        (tmp_path / "edited.json").write_text(json.dumps(record))
        return problem_in(tmp_path / "edited.json")

    return problem


def test_no_trajectory_is_missing():
    assert len(PATHS) == 103


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_trajectory(path):
    assert problem_in(path) is None


@pytest.mark.parametrize("name", ["graphcore-rigl", "graphcore-rigl_block"])
def test_until_is_the_default_prune_schedule(name, backend):
    record = load(name)
    config, mask = record["config"], torch.tensor(record["mask"]["fc/W"])
    every = config["prune_every"]
    sparse = gw.sparse(
        mask=mask,
        every=every,
        drop=config["prune_ratio"],
        block=config["block_size"],
        until=every * config["total_rounds"],
    )
    rule = gw.sgd(config["learning_rate"], momentum=config["momentum"])
    replay(record, Translation([rule, sparse]), backend)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("neon-adam", "expected"),
        ("graphcore-momentum_ema", "expected_ema"),
        ("optax-schedule_free_adamw", "expected_eval"),
        ("graphcore-rigl", "expected_mask"),
        ("graphcore-rigl", "expected_momentum"),
        ("neon-schedule_exp", "learning_rates"),
    ],
)
@pytest.mark.parametrize("error", [1e-4, float("nan")])
def test_one_perturbed_number_fails(name, key, error, problem):
    record = load(name)
    holder, index = record[key], -1
    while isinstance(holder[index], list | dict):
        holder = holder[index]
        index = next(iter(holder)) if isinstance(holder, dict) else 0
    holder[index] += error
    assert f"call {len(record['grads'])}, {key}" in problem(record)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda r: r.update(system="caffe"), "system 'caffe'"),
        (lambda r: r["config"].update(rule="ftrl"), "rule 'ftrl'"),
        (lambda r: r["config"].update(colour=1), "config keys colour"),
        (lambda r: r["config"]["stages"][0].update(colour=1), "config keys colour"),
        (lambda r: r["config"]["stages"][0].update(op="noise"), "op 'noise'"),
        (lambda r: r["config"].pop("learning_rate"), "lacks learning_rate"),
        (lambda r: r.update(expected_variance=[]), "expected_variance"),
        (lambda r: r["expected"].pop(), "11 entries for 12 calls"),
        (lambda r: r.update(grads=[], expected=[]), "0 calls"),
        (lambda r: r["expected"][0].pop("fc/b"), "call 1, expected"),
    ],
)
def test_what_is_not_understood_fails(edit, message, problem):
    record = load("tensorpack-scale")
    edit(record)
    assert message in problem(record)


def scale(*rules):
    return {"op": "scale", "rules": rules}


def values(at, values):
    return {"kind": "values", "at": at, "values": values}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("neon-adam_clip_value", {"clip_value": -0.8, "param_clip": -0.7}),
        ("neonfork-clip_after", {"bound": -0.7}),
        ("neon-momentum", {"clip_norm": 0, "clip_value": 0, "param_clip": 0, "schedule": None}),
        ("neon-sgd", {"param_clip": 0.1}),
        ("neon-momentum_schedule", {"epochs": [0, 1, 1, 1, 3, 3, 3, 3, 7, 7, 8, 50]}),
        (
            "neon-schedule_base_values",
            {
                "epochs": [0, 1, 3, 4, 5, 6, 7, 7, 8, 9, 10, 11],
                "schedule": values([1, 2, 4, 8], [0, 9.0, 0.04, 0.01]),
            },
        ),
        (
            "neon-momentum_schedule",
            {"schedule": None, "learning_rate": [0.1] * 4 + [0.03] * 4 + [0.009] * 4},
        ),
        ("tensorpack-scale", {"stages": [scale(["conv1/W|none", 0.5], ["fc|conv1", 2.0])]}),
        (
            "tensorpack-map_drop",
            {"stages": [scale(["fc/W", 0]), {"op": "clip_global_norm", "max_norm": 4.0}]},
        ),
    ],
)
def test_another_config_with_the_same_meaning_passes(name, changes, problem):
    record = load(name)
    record["config"] |= changes
    assert problem(record) is None


def test_a_tensor_dropped_after_a_clip_still_counts_in_its_norm(problem):
    record = load("tensorpack-global_norm_clip")
    record["config"]["stages"].append({"op": "drop", "regex": "fc/W"})
    for weights in record["expected"]:
        weights["fc/W"] = record["params"]["fc/W"]
    assert problem(record) is None


def test_the_command_counts_and_fails_without_crashing(tmp_path):
    (tmp_path / "a.json").write_text("{")
    (tmp_path / "b.json").write_text(json.dumps(load("neon-sgd")))
    command = [sys.executable, "-m", "tests.replay", tmp_path]
    result = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, text=True)
    first, *rest = result.stdout.splitlines()
    assert first.startswith("FAIL a.json: JSONDecodeError")
    assert rest == ["PASS b.json", "1 passed, 1 failed"]
    assert result.returncode == 1


def test_the_command_succeeds_only_on_a_folder_that_passes(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])
    assert "no .json file" in capsys.readouterr().err
    (tmp_path / "b.json").write_text(json.dumps(load("neon-sgd")))
    assert main([str(tmp_path)]) == 0
