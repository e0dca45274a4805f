"""Several averages in one recipe."""

import pytest
import torch

import gradweld as gw
from tests.averages.nets import Reference, assert_close, run
from tests.models import assert_identical, make_net, unchanged


def test_each_follows_its_averaged_model_in_the_same_two_passes(backend, dtype, device):
    model, decays = make_net(dtype, device), {"fast": 0.5, "slow": 0.9, None: 0.7}
    averages = [gw.ema(decay, debias=False, name=name) for name, decay in decays.items()]
    opt = gw.Optimizer(model, [gw.clip_norm(1.0), gw.adamw(lr=0.05), averages], backend=backend)
    references = {name: Reference(model, decay) for name, decay in decays.items()}

    run(model, opt, 5, *references.values())

    assert "2 passes" in opt.explain()
    for name, reference in references.items():
        assert_close(opt.averaged_state_dict(name), reference.state_dict())
        with unchanged(model, opt), opt.averaged(name):
            assert_close(model.state_dict(), reference.state_dict())
            assert_close(opt.averaged_state_dict(), reference.state_dict())


def test_where_all_have_names_the_default_is_the_first():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.9, name="z"), gw.ema(0.5, name="a")])
    run(model, opt, 2)

    assert_identical(opt.averaged_state_dict(), opt.averaged_state_dict("z"))
    with opt.averaged(), pytest.raises(gw.RecipeError, match="'a' cannot run inside averaged"):
        opt.averaged_state_dict("a")


def test_a_named_average_may_stand_beside_a_rule_that_has_its_own():
    found = []
    for extra in [], [gw.ema(0.0, name="last")]:
        model = make_net()
        opt = gw.Optimizer(model, [gw.schedule_free_adamw(lr=0.05), extra])
        run(model, opt, 3)
        found.append(opt.averaged_state_dict())

    assert_identical(*found)
    assert_identical(opt.averaged_state_dict("last"), model.state_dict())


def test_a_checkpoint_goes_by_the_names_and_not_by_their_order():
    model, averages = make_net(), [gw.ema(0.9, name="slow"), gw.ema(0.5, name="fast")]
    opt = gw.Optimizer(model, [gw.sgd(0.1), averages])
    run(model, opt, 3)
    other = gw.Optimizer(model, [gw.sgd(0.1), averages[::-1]])

    other.load_state_dict(opt.state_dict())

    assert_identical(other.averaged_state_dict("slow"), opt.averaged_state_dict("slow"))


def test_a_config_file_may_give_any_text_or_number_as_a_name():
    config = [
        "sgd",
        {"ema": [{"decay": 0.9, "name": 0.9, "buffers": "yes"}, {"decay": 0.5, "name": "off"}]},
        {"power_ema": {"width": "5e-2", "name": None}},
    ]

    assert list(map(repr, gw.from_config(config)[1:])) == [
        "ema(decay=0.9, name='0.9', buffers=True)",
        "ema(decay=0.5, name='off')",
        "power_ema(width=0.05)",
    ]
    with pytest.raises(gw.RecipeError, match="into must be a module"):
        gw.from_config({"ema": {"decay": 0.9, "into": "teacher"}})


def test_mistakes():
    opt = gw.Optimizer(make_net(), [gw.sgd(), gw.ema(0.9), gw.ema(0.5, name="fast")])
    with pytest.raises(gw.RecipeError, match=r"no average named 'slow'.*without a name, 'fast'"):
        opt.averaged_state_dict("slow")
    for name in None, "twice":
        with pytest.raises(gw.RecipeError, match="different names with name="):
            gw.Optimizer(
                make_net(), [gw.sgd(), gw.ema(0.9, name=name), gw.power_ema(0.1, name=name)]
            )
    for name in "", 3, torch.nn.Tanh():
        with pytest.raises(gw.RecipeError, match="name must be a text"):
            gw.ema(0.9, name=name)
