"""Each of the later transforms as a user meets it: from a file, on 16-bit weights, and resumed."""

import json

import pytest
import torch

import gradweld as gw
from tests.models import assert_identical, flat, make_net, set_gradients, through_disk, unchanged

OFTEN = {"every": 2, "cautious_decay": True, "weight_decay": 0.1}
# Each as a file has it, and as Python does. YAML reads 3e-3 as a string.
ENTRIES = {
    "muon": (
        {
            "muon": {
                "coefficients": "polar_express",
                "normuon": "9e-1",
                "summed": True,
                "gram": True,
            }
        },
        gw.muon(coefficients="polar_express", normuon=0.9, summed=True, gram=True),
    ),
    "table": (
        {"muon": {"coefficients": [[3.4, -4.7, 2], [2, -1.5, "5e-1"]], "precision": "float16"}},
        gw.muon(coefficients=[(3.4, -4.7, 2), (2, -1.5, 0.5)], precision=torch.float16),
    ),
    "view": (
        [{"view": {"rows": [9, 5, 5], "on": "hidden.weight"}}, {"muon": {"normuon": 0.9}}],
        [gw.view(rows=(9, 5, 5), on="hidden.weight"), gw.muon(normuon=0.9)],
    ),
    "soap": ({"soap": {"start": 2, **OFTEN}}, gw.soap(start=2, **OFTEN)),
    "shampoo": ({"shampoo": {"start": 2, **OFTEN}}, gw.shampoo(start=2, **OFTEN)),
    "galore": ({"galore": {"rank": 3, **OFTEN}}, gw.galore(rank=3, **OFTEN)),
    "ademamix": ({"ademamix": {"betas": [0.9, 0.9, 0.99]}}, gw.ademamix(betas=(0.9, 0.9, 0.99))),
    "prodigy": ({"prodigy": {"d0": "1e-2"}}, gw.prodigy(d0=1e-2)),
    "gradient_ema": ({"gradient_ema": {"decay": 0.9}}, gw.gradient_ema(0.9)),
    "torch_optimizer": ({"torch_optimizer": "NAdam"}, gw.torch_optimizer(torch.optim.NAdam)),
}


def build(recipe, dtype):
    model = make_net(dtype)
    return model, gw.Optimizer(
        model, recipe, rounding="exact" if dtype is torch.half else "stochastic"
    )


def drive(model, opt, steps):
    for step in steps:
        set_gradients(model, step)
        opt.step()


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("name", ENTRIES)
def test_with_a_skip_and_a_resume_it_is_the_unbroken_run_from_python(name, narrow):
    config, entry = ENTRIES[name]
    # A rule that takes all parameters leaves none for another.
    rest = name not in ("ademamix", "prodigy", "torch_optimizer")
    recipe = gw.from_config(json.loads(json.dumps([config, *["adamw"] * rest])))
    unbroken = build([entry, *[gw.adamw()] * rest], narrow)
    first, (model, opt) = build(recipe, narrow), build(recipe, narrow)
    drive(*unbroken, range(6))

    drive(*first, range(3))
    first[0].hidden.weight.grad[0, 0] = torch.inf
    with unchanged(*first):
        first[1].step()
    model.load_state_dict(first[0].state_dict())
    opt.load_state_dict(through_disk(first[1].state_dict()))
    drive(model, opt, range(3, 6))

    assert_identical(model.state_dict(), unbroken[0].state_dict())
    assert not flat(model).equal(flat(first[0]))
    assert opt.explain() == unbroken[1].explain()
