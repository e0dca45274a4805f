"""`shard_state=True`: each replica keeps its share of the state, and the update stays the same."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from gradweld.interop.tensors import dtensor
from tests.distributed import language
from tests.distributed.language import assert_same_change, batch, gathered, weights, whole
from tests.distributed.layouts import Layout, ddp, in_layouts, mesh, spread
from tests.distributed.test_checkpoints import load, state_of
from tests.distributed.worlds import on_ranks, shares_worlds
from tests.models import batch as images
from tests.models import flat, loss_on, make_net, make_parameters, set_gradients, split
from tests.recipes import RECIPES
from tests.transforms.test_sparse_rows import Model, lookups

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("rule", language.RULES)
@in_layouts("ddp", "ddp_bucket_view", "pipeline_ddp", "tensor_parallel")
def test_it_gives_torchs_update_of_the_whole_batch(layout, rule):
    alone, ranks = language.make_model(tied=True), spread(layout, tied=True)
    start, batches = whole(alone.state_dict()), list(map(batch, range(4)))

    reports = ranks.train(ranks.optimizer(language.recipe(rule), shard_state=True), batches)
    norms = language.train_with_torch(alone, batches, rule)

    assert_same_change(weights(ranks.model), whole(alone.state_dict()), start)
    assert [report.grad_norm for report in reports] == pytest.approx(norms, rel=1e-10)


@pytest.mark.sampled
@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_every_recipe_gives_the_unsharded_update(name):
    def train(**options):
        model = DistributedDataParallel(make_net())
        opt = gw.Optimizer(model, RECIPES[name](), **options)
        for step in range(5):
            own = list(split(images(step), [3, 5]))[dist.get_rank()]
            opt.backward(loss_on(model, own), weight=len(own[0]))
            opt.step()
            opt.zero_grad()
        if not any(t.definition.view for t in opt._engine.table.recipe.transforms.values()):
            return weights(model), None
        with opt.averaged():
            averaged = weights(model)
        return weights(model), averaged

    start = whole(make_net().state_dict())
    for found, wanted in zip(train(shard_state=True), train(), strict=True):
        if wanted is not None:
            assert_same_change(found, wanted, start)


def held(opt):
    tensors = (dtensor.local(t) for state in opt.state.values() for t in state.values() if t.ndim)
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


SHARED = {
    "adamw and ema": lambda: ([gw.adamw(), gw.ema(0.9)], {}),
    "int8": lambda: ([gw.adamw()], {"state_dtype": torch.int8, "rounding": "exact"}),
    "normuon": lambda: ([gw.muon(normuon=0.9), gw.adamw()], {}),
    "soap": lambda: ([gw.soap(), gw.adamw()], {}),
    "shampoo": lambda: ([gw.shampoo(), gw.adamw()], {}),
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("ranks", "most"), [(2, 0.6), (4, 0.35)])
@on_ranks(lambda ranks, **_: ranks)
def test_a_rank_holds_its_share_even_if_one_table_is_most_of_the_model(ranks, most, name):
    def build(**keywords):
        recipe, options = SHARED[name]()
        parameters = make_parameters([(101, 16), (16, 16), (16,)], torch.bfloat16)
        opt = gw.Optimizer(parameters, recipe, **options, **keywords)
        for step in range(2):
            set_gradients(parameters, step)
            opt.step()
        return flat(parameters), held(opt)

    (ours, share), (theirs, everything) = build(group=mesh(), shard_state=True), build(group=mesh())

    assert 0 < share < most * everything
    assert torch.equal(ours, theirs)


@on_ranks(2)
def test_a_sparse_gradient_gives_torchs_sparse_adam():
    ours, theirs = Model(), Model()
    wrapped, start = DistributedDataParallel(ours), whole(ours.state_dict())
    recipe = [gw.sparse_adam(lr=0.1), gw.freeze("head")]
    opt = gw.Optimizer(wrapped, recipe, shard_state=True, average=False)
    adam = torch.optim.SparseAdam([theirs.table.weight], lr=0.1)

    for index in map(lookups, range(3)):
        opt.backward(wrapped(index.chunk(2)[dist.get_rank()]), summed=True)
        theirs(index).backward()
        for each in opt, adam:
            each.step()
            each.zero_grad()

    assert_same_change(weights(ours), whole(theirs.state_dict()), start)


@in_layouts("ddp")
def test_gradients_that_were_not_synchronised_are_refused(layout):
    ranks = spread(layout)
    opt = ranks.optimizer(language.recipe(), shard_state=True)
    with opt.no_sync():
        language.mean_loss(ranks.model, ranks.share(batch(0))).backward()

    with pytest.raises(gw.RecipeError, match="not synchronised"):
        opt.step()


@in_layouts("ddp")
def test_it_follows_a_weight_that_moves_and_skips_on_all_ranks(layout):
    alone, ranks = language.make_model(), spread(layout)
    start, opt = whole(alone.state_dict()), ranks.optimizer(language.recipe(), shard_state=True)
    ranks.train(opt, [batch(0)])
    for p in ranks.model.parameters():
        p.data = p.data.clone()
        p.grad = torch.ones_like(p)
    ranks.model.module.first.up.weight.grad[-1] = torch.inf

    with pytest.warns(RuntimeWarning, match="first.up.weight"):
        opt.step()
    opt.zero_grad()
    ranks.train(opt, [batch(1)])
    language.train_with_torch(alone, [batch(0), batch(1)])

    assert_same_change(weights(ranks.model), whole(alone.state_dict()), start)


@on_ranks(2)
def test_it_takes_effect_when_ddp_wraps_the_model_later():
    model = language.make_model()
    opt = gw.optim.AdamW(model.parameters(), shard_state=True)
    before = 2 * sum(p.nbytes for p in model.parameters())

    ddp(model).train(opt, [batch(0)])

    assert 0 < held(opt) < 0.6 * before
    weights(model)


@in_layouts("ddp")
def test_verify_and_a_copy_work(layout):
    ranks = spread(layout)
    opt = ranks.optimizer(language.recipe(), shard_state=True)
    ranks.train(opt, [batch(0)])
    parts = language.parts(ranks.share(batch(1)), 2)

    def loop(micro_batches):
        for part in micro_batches:
            opt.backward(language.mean_loss(ranks.model, part), language.tokens(part))

    assert gw.verify(opt, loop, parts, whole=batch(1))
    assert held(copy.deepcopy(opt)) == held(opt)


def build(layout, seed, **keywords):
    alone = Layout(language.make_model(seed=seed), keywords={"group": "local"})
    ranks = alone if layout is None else spread(layout, seed=seed)
    recipe = [gw.soap(start=2, every=2, eps=1e-4, on="*.up.weight"), gw.adamw(), gw.ema(0.9)]
    return ranks, ranks.optimizer(recipe, **keywords)


def leg(layout, shard_state, steps, folder, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    ranks, opt = build(layout, steps.start, shard_state=shard_state)
    unbroken, unbroken_opt = build(None, 0)
    if steps.start:
        load(ranks, opt, folder / str(steps.start), options)
    ranks.train(opt, map(batch, steps))
    unbroken.train(unbroken_opt, map(batch, range(steps.stop)))
    dcp.save(state_of(ranks, opt, options), checkpoint_id=folder / str(steps.stop))

    start = language.make_model().state_dict()
    assert_same_change(weights(ranks.model), unbroken.model.state_dict(), start)
    assert_same_change(whole(opt.averaged_state_dict()), unbroken_opt.averaged_state_dict(), start)


@shares_worlds
@pytest.mark.parametrize("flatten", [False, True])
def test_a_checkpoint_resumes_on_other_ranks_in_other_layouts_and_alone(worlds, tmp_path, flatten):
    worlds[2].run(leg, "ddp", True, range(3), tmp_path, flatten)
    worlds[4].run(leg, "hsdp", False, range(3, 4), tmp_path, flatten)
    worlds[4].run(leg, "ddp", True, range(4, 6), tmp_path, flatten)
    leg(None, False, range(6, 7), tmp_path, flatten)
    worlds[2].run(leg, "ddp", True, range(7, 8), tmp_path, flatten)
    worlds[2].run(leg, "ddp", False, range(8, 9), tmp_path, flatten)


@in_layouts("ddp")
def test_a_plain_checkpoint_loads_into_it(layout):
    (alone, plain), (ranks, opt) = build(None, 0), build(layout, 0, shard_state=True)
    start = whole(alone.model.state_dict())
    alone.train(plain, map(batch, range(3)))

    ranks.model.module.load_state_dict(alone.model.state_dict())
    opt.load_state_dict(plain.state_dict())
    for each in (alone, plain), (ranks, opt):
        each[0].train(each[1], [batch(3)])

    assert_same_change(weights(ranks.model), alone.model.state_dict(), start)


def save_one_share(layout, path):
    ranks, opt = build(layout, 0, shard_state=True)
    ranks.train(opt, [batch(0)])
    torch.save(opt.state_dict(), file := io.BytesIO())
    own, first = file.getvalue(), gathered(file.getvalue())[0]
    opt.load_state_dict(torch.load(io.BytesIO(own), weights_only=False))
    if dist.get_rank():
        with pytest.raises(gw.CheckpointError, match="only the share of rank 0 of 2"):
            opt.load_state_dict(torch.load(io.BytesIO(first), weights_only=False))
    else:
        path.write_bytes(first)


@shares_worlds
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_one_ranks_share_loads_on_that_rank_and_nowhere_else(worlds, tmp_path, layout):
    worlds[2].run(save_one_share, layout, tmp_path / "share.pt")
    _, opt = build(None, 0)

    with pytest.raises(gw.CheckpointError, match="only the share of rank 0 of 2"):
        opt.load_state_dict(torch.load(tmp_path / "share.pt", weights_only=False))


@on_ranks(4)
def test_large_weights_are_exchanged_as_small_ones_are():
    """On a CPU the first two are sent in place, and two ranks have no row of the second."""

    def train(**options):
        parameters = make_parameters([(1025, 300), (2, 2**18), (5, 3)], torch.float64)
        opt = gw.Optimizer(parameters, [gw.sgd(0.1, momentum=0.9)], **options)
        for step in range(2):
            set_gradients(parameters, step)
            opt.step()
        return flat(parameters)

    assert torch.equal(train(shard_state=True, group=mesh()), train())


@on_ranks(2)
def test_it_finds_a_ddp_that_it_was_not_given_or_else_is_refused():
    model = torch.nn.Linear(4, 6)
    opt = gw.Optimizer(model.parameters(), [gw.adamw()], shard_state=True)
    model(torch.ones(4)).sum().backward()
    with pytest.raises(gw.RecipeError, match="shard_state=True has found no ranks"):
        opt.step()

    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(torch.ones(4)).sum().backward()
    opt.step()

    assert opt.state[model.weight]["exp_avg"].to_local().shape == (3, 4)
