"""Every reduction, Muon's matrices and sparse regrowth give the result of one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import gradweld as gw
from tests import models
from tests.distributed import language
from tests.distributed.language import assert_same_change, make_model, train_alone, weights, whole
from tests.distributed.layouts import in_layouts, mesh, spread
from tests.distributed.worlds import on_ranks, slow
from tests.recipes import RECIPES, shrink_columns, signs, unit_momentum


def state_of(opt, p):
    state = dict(opt.state.get(p, {}))
    inner, *_ = state.pop("torch_state", [{}])
    return whole(state | {f"torch's {key}": value for key, value in inner.items()})


def check_sharded(name, **options):
    model, reference = models.twins()
    fully_shard(model, mesh=mesh(), **options)
    opt = gw.Optimizer(model, RECIPES[name]())
    reference_opt = gw.Optimizer(reference, RECIPES[name](), group="local")
    sizes = {2: [3, 5], 4: [1, 3, 2, 2]}[dist.get_world_size()]

    for step in range(7):
        share = list(models.split(models.batch(step), sizes))[dist.get_rank()]
        opt.backward(torch.nn.functional.cross_entropy(model(share[0]), share[1]), len(share[1]))
        opt.step()
        opt.zero_grad()
    models.train(reference, reference_opt, 7)

    start = models.make_net().state_dict()
    assert_same_change(weights(model), reference.state_dict(), start)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        found, wanted = state_of(opt, ours), state_of(reference_opt, theirs)
        # What `accumulate` holds is weighted by items here, and by calls there.
        assert found.keys() == wanted.keys()
        if "accumulate" not in name:
            torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.sampled
@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_on_uneven_shards(name):
    check_sharded(name)


# On four ranks, the last holds nothing of the head's five rows.
@pytest.mark.parametrize(
    "name",
    ["user_written", slow("unit_gradients"), "adafactor", "muon", "rigl", slow("accumulated_set")],
)
@on_ranks(4)
def test_on_empty_shards(name):
    check_sharded(name)


@pytest.mark.parametrize("name", ["unit_gradients", "adafactor", "rigl", "accumulated_set"])
@on_ranks(2)
def test_on_shards_of_columns(name):
    check_sharded(name, shard_placement_fn=lambda p: Shard(int(p.ndim > 1 and p.shape[1] % 2 == 0)))


@gw.gradient
def by_largest(g, p, s):
    return g / (gw.ops.amax(gw.ops.abs(g), over="global") + gw.ops.amax(p, over="tensor") ** 2)


@gw.constraint
def recentre(p, s):
    return p - 0.1 * gw.ops.mean(p, over="global")


MIXTURES = {
    "reductions": lambda: [
        by_largest(),
        gw.clip_norm(0.5, per="tensor"),
        gw.clip_norm(0.3, on="second.*"),
        gw.adafactor(lr=0.05, eps=(1e-7, 1e-3), on="*.up.*"),
        gw.lamb(lr=0.03, on="*.down.*"),
        unit_momentum(lr=0.05),
        shrink_columns(0.9, on=gw.matrices),
        recentre(),
    ],
    "whole_matrices": lambda: [
        gw.accumulate(2),
        signs(on="*.up.weight"),
        gw.muon(lr=0.05, momentum=0.5, on="*.up.weight"),
        gw.adamw(lr=0.01, eps=1e-4),
        gw.sparse(0.5, every=1, on="*.down.weight"),
        gw.sparse(0.5, "set", every=2, on="head.weight"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
@in_layouts(
    "ddp",
    "hsdp",
    "tensor_parallel",
    "fsdp_tensor_parallel",
    "1f1b",
    "pipeline_fsdp",
)
def test_in_other_layouts(layout, name):
    tied = layout in ("1f1b", "pipeline_fsdp")
    split, reference = spread(layout, tied=tied), make_model(tied=tied)
    opt = split.optimizer(MIXTURES[name]())
    reference_opt = gw.Optimizer(reference, MIXTURES[name](), group="local")
    batches = [language.batch(step) for step in range(5)]

    split.train(opt, batches)
    opt.flush()
    train_alone(reference, reference_opt, batches)
    reference_opt.flush()

    start = make_model(tied=tied).state_dict()
    assert_same_change(weights(split.model), reference.state_dict(), start)
    assert opt.report.updates == reference_opt.report.updates


@gw.gradient
def noisy(g, p, s):
    return g + 1e-3 * gw.ops.randn()


MATRIX_RULES = {
    "muon": lambda: [gw.view(rows=2, on="*.up.weight"), gw.muon(lr=0.02, normuon=0.9)],
    "soap": lambda: [gw.soap(every=2)],
    "shampoo": lambda: [gw.shampoo(every=2)],
    "galore": lambda: [noisy(), gw.galore(lr=0.02, rank=3, every=3)],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MATRIX_RULES)
@in_layouts("ddp", "fsdp", slow("fsdp_tensor_parallel"), slow("1f1b"))
def test_matrix_rules_at_their_defaults(layout, name):
    split, reference = spread(layout), make_model()
    batches = [language.batch(step) for step in range(9)]
    recipe = [*MATRIX_RULES[name](), gw.adamw(lr=0.01)]

    split.train(split.optimizer(recipe), batches)
    train_alone(reference, gw.Optimizer(reference, recipe, group="local"), batches)

    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@in_layouts("fsdp")
def test_a_torch_optimizer_is_refused_on_shards(layout):
    with pytest.raises(gw.RecipeError, match=r"it is sharded.*gather=True"):
        spread(layout).optimizer([gw.torch_optimizer(torch.optim.Adam)])


@in_layouts("fsdp")
def test_a_regrowth_callback_gets_whole_tensors(layout):
    def recipe(calls):
        return [gw.sgd(0.1), gw.sparse(0.5, every=1, callback=lambda *call: calls.append(call))]

    split, reference, found, wanted = spread(layout), make_model(), [], []

    split.train(split.optimizer(recipe(found)), [language.batch(0)])
    train_alone(
        reference, gw.Optimizer(reference, recipe(wanted), group="local"), [language.batch(0)]
    )

    assert wanted
    torch.testing.assert_close({c[0]: c[1:] for c in found}, {c[0]: c[1:] for c in wanted})


@in_layouts("fsdp", "fsdp_tensor_parallel")
def test_the_monitor_measures_whole_tensors(layout):
    split, reference, batches = spread(layout), make_model(), [language.batch(0)]
    chosen = [gw.monitor(histograms=1), language.recipe()]
    opt, reference_opt = split.optimizer(chosen), gw.Optimizer(reference, chosen, group="local")

    split.train(opt, batches)
    train_alone(reference, reference_opt, batches)

    torch.testing.assert_close(dict(opt.stats), dict(reference_opt.stats), rtol=1e-6, atol=0)
