"""A step is a flat list of commands, which is built once."""

import pytest
import torch

import gradweld as gw
from gradweld.runtime.execute import prepare
from gradweld.runtime.program.commands import Call, Copy, Scalars, Sweep
from tests.models import assert_same_change, flat, make_parameters, set_gradients
from tests.programs import commands


def stepped(shapes, recipe, **options):
    params = make_parameters(shapes)
    opt = gw.Optimizer(params, recipe, **options)
    set_gradients(params, 0)
    opt.step()
    return params, opt


def full():
    return [gw.clip_norm(1.0), gw.adamw(0.01), gw.ema(0.9)]


@pytest.mark.parametrize("count", [1, 300])
def test_the_full_recipe_measures_once_and_writes_once_for_any_number_of_tensors(count):
    _, opt = stepped([(3, 4)] * count, full())

    program = [command for command in commands(opt) if not isinstance(command, Scalars)]
    assert [(type(sweep), bool(sweep.kernel.stores)) for sweep in program] == [
        (Sweep, False),
        (Sweep, True),
    ]


def test_matrix_work_is_a_call_that_comes_before_the_first_write():
    _, opt = stepped([(6, 4), (6, 4), (5,)], [gw.muon(0.1), gw.adamw(0.01)])

    program = commands(opt)
    calls = [i for i, command in enumerate(program) if isinstance(command, Call)]
    writes = [i for i, c in enumerate(program) if isinstance(c, Sweep) and c.kernel.stores]
    assert sum(len(program[i].members) for i in calls) == 2
    assert max(calls) < min(writes)


def test_only_a_gradient_in_another_layout_is_copied():
    params, opt = stepped([(6, 4), (6, 4)], full())
    assert not commands(opt, Copy)

    params["p1"].grad = params["p1"].grad.T.contiguous().T
    opt.step()

    assert [len(copy.active) for copy in commands(opt, Copy)] == [1]


def test_a_changing_set_of_gradients_builds_nothing_and_gives_torchs_result(backend, monkeypatch):
    builds, build = [], prepare.build
    monkeypatch.setattr(prepare, "build", lambda *args: builds.append(args) or build(*args))
    ours, theirs = (make_parameters([(3, 4), (5,)] * 10) for _ in "ab")
    start = flat(ours)
    opt = gw.Optimizer(ours, [gw.adamw(0.01)], backend=backend)
    reference = torch.optim.AdamW(theirs.values(), 0.01)

    for step in range(8):
        absent = torch.randperm(20)[: step + 1].tolist()
        for params, optimizer in (ours, opt), (theirs, reference):
            set_gradients(params, step)
            for number in absent:
                params[f"p{number}"].grad = None
            optimizer.step()

    assert len(builds) == 1
    assert_same_change(ours, theirs, start)


def test_explain_lists_the_commands_only_when_asked():
    _, opt = stepped([(3, 4), (5,)], full())

    plain, listed = opt.explain(), opt.explain(program=True)

    assert "Program" not in plain
    lines = listed.removeprefix(plain).strip().splitlines()
    assert [line.split()[0] for line in lines[1:]] == [type(c).__name__ for c in commands(opt)]
    assert "writes 17 elements" in listed
