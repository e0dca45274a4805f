"""After a synchronised pass, `.grad` is the whole batch's so far, whoever owns the parameter."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.language import (
    batch,
    make_model,
    mean_loss,
    parts,
    recipe,
    summed_loss,
    tokens,
)
from tests.distributed.layouts import Pipeline, in_layouts, spread
from tests.distributed.test_traffic import Operations
from tests.distributed.test_unscale import gradients
from tests.distributed.worlds import on_ranks, slow

SGD = recipe("sgd", clip=False)
# The optimizer leaves these to nobody.
OTHERS = ("first.", "head.")
UNOWNED = gw.freeze([f"{prefix}*" for prefix in OTHERS])


def assert_gradients(model, *batches, loss_scale=1, before=None):
    reference = make_model()
    total = sum(summed_loss(reference(inputs), targets) for inputs, targets in batches)
    (total / sum(map(tokens, batches))).backward()
    found, wanted = gradients(model), {n: p.grad for n, p in reference.named_parameters()}
    for name, gradient in wanted.items():
        is_own = not name.startswith(OTHERS)
        expected = gradient * (loss_scale if is_own else 1) + (before or {}).get(name, 0)
        torch.testing.assert_close(found[name], expected, rtol=1e-10, atol=1e-13, msg=name)


@pytest.mark.sampled
@pytest.mark.parametrize("loss_scale", [1, 8])
@in_layouts(
    *("ddp", "ddp_both", "fsdp", "fsdp_always_sync", "tensor_parallel", "1f1b", "gpipe_two_calls"),
    *map(slow, ("hsdp", "fsdp_tensor_parallel", "interleaved", "pipeline_ddp", "pipeline_fsdp")),
)
def test_after_each_synchronised_pass(layout, loss_scale):
    split = spread(layout)
    opt = split.optimizer([UNOWNED, SGD], loss_scale=loss_scale)
    # In the second, the first half of the ranks have nothing to count.
    batches = [batch(0), batch(1, blank=slice(8)), batch(2)]

    for count, data in enumerate(batches, 1):
        split.backward(opt, data)
        assert_gradients(split.model, *batches[:count], loss_scale=loss_scale)


@in_layouts("ddp", "ddp_both", "fsdp", "1f1b")
def test_what_another_leaf_held_is_added_to(layout):
    split = spread(layout)
    opt = split.optimizer([UNOWNED, gw.sgd(lr=0.0)])
    split.backward(opt, batch(5))
    opt.step()
    before = {n: g.clone() for n, g in gradients(split.model).items() if n.startswith(OTHERS)}
    for group in opt.param_groups:
        for p in group["params"]:
            p.grad = None

    for step in range(2):
        split.backward(opt, batch(step))

    assert before
    assert_gradients(split.model, batch(0), batch(1), before=before)


@in_layouts("ddp", "fsdp")
def test_a_total_needs_no_sweep(layout):
    split = spread(layout)
    opt = split.optimizer([UNOWNED, SGD])
    share = split.share(batch(0))
    micro_batches = parts(share, (2, 3)[dist.get_rank()] if layout == "ddp" else 3)

    with Operations() as seen:
        for i, part in enumerate(micro_batches, 1):
            with opt.no_sync(i < len(micro_batches)):
                opt.backward(mean_loss(split.model, part), tokens(part), total=tokens(share))

    assert_gradients(split.model, batch(0))
    assert "mul_" not in {
        op.overloadpacket.__name__.removeprefix("_foreach_") for op in seen.others
    }


@in_layouts("ddp", "ddp_always_sync", "fsdp", "1f1b")
def test_a_filler_whose_gradient_is_nan_adds_nothing(layout):
    split = spread(layout)
    opt, empty = split.optimizer([UNOWNED, SGD]), batch(1, blank=slice(None))
    split.backward(opt, batch(0))

    if isinstance(split, Pipeline):
        split.schedule._loss_fn = lambda output, _: output.sum() * torch.nan
        split.backward(opt, empty)
    else:
        opt.backward(split.model(empty[0]).sum() * torch.nan, weight=0)

    assert_gradients(split.model, batch(0))


@in_layouts("ddp", "fsdp", "1f1b")
def test_an_overflow_of_another_leaf_on_one_rank_lowers_the_scale_on_all(layout):
    split = spread(layout)
    opt = split.optimizer([UNOWNED, SGD], loss_scale="dynamic")
    for name, module in split.model.named_modules():
        if name.endswith("head") and dist.get_rank() == 1:
            module.register_forward_hook(spike_bias)

    split.backward(opt, batch(0))
    opt.step()

    assert all(p.grad is None for n, p in split.model.named_parameters() if "head." in n)
    assert (opt.report.updated, opt.scale(torch.ones(()))) == (True, 2**15)


def spike_bias(module, *_):
    module.bias.register_hook(lambda gradient: gradient + torch.inf)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        dist.all_reduce(value := value.clone())
        return value

    backward = forward


@on_ranks(2)
def test_a_pass_inside_no_sync_may_mix_the_ranks_gradients():
    """As synchronised batch norm and experts on other ranks do."""

    class Centred(nn.Linear):
        def forward(self, values):
            return super().forward(values) * Summed.apply(super().forward(values).sum())

    torch.manual_seed(0)
    model, twin = DistributedDataParallel(Centred(3, 1).double()), nn.Linear(3, 1).double()
    twin.load_state_dict(model.module.state_dict())
    opt, total = gw.Optimizer(model, SGD), 0
    for i, sizes in enumerate([(1, 7), (4, 2)]):
        data = torch.randn(sum(sizes), 3, dtype=torch.float64)
        own = data.split(sizes)[dist.get_rank()]
        with opt.no_sync(i == 0):
            opt.backward(model(own).square().mean(), weight=len(own))
        total = total + (twin(data) * twin(data).sum()).square().sum()

    (total / 14).backward()
    torch.testing.assert_close(model.module.weight.grad, twin.weight.grad, rtol=1e-10, atol=0)


@pytest.mark.parametrize("is_local", [False, True])
@on_ranks(2)
def test_a_tensor_hook_sees_a_share_and_no_multiple(is_local):
    model, seen = DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
    model.module.weight.register_hook(lambda gradient: seen.append(gradient.item()))
    opt = gw.Optimizer(model, SGD)

    with opt.no_sync(is_local):
        opt.backward(model(torch.ones(1)).sum(), weight=(100, 300)[dist.get_rank()])

    assert seen == [(0.5, 1.5)[dist.get_rank()]]


@pytest.mark.parametrize("always_sync", [False, True])
@on_ranks(2)
def test_many_passes_of_16_bits(always_sync):
    model = DistributedDataParallel(nn.Linear(64, 1, bias=False).bfloat16())
    opt = gw.Optimizer(model, SGD)
    data = (1 + 0.1 * torch.randn(2, 300, 64)).bfloat16()

    for i, row in enumerate(data[dist.get_rank()], 1):
        with opt.no_sync(i < 300 and not always_sync):
            opt.backward(model(row).float().sum())

    wanted = data.float().mean((0, 1))
    assert (model.module.weight.grad[0] - wanted).norm() < 0.01 * wanted.norm()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.rare = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()

    def forward(self, values, is_rare):
        values = self.trunk(values)
        return (self.rare(values) if is_rare else values).square().sum(1)


@on_ranks(2)
def test_another_leaf_that_only_one_rank_uses():
    model, rank = DistributedDataParallel(Branches(), find_unused_parameters=True), dist.get_rank()
    twin = copy.deepcopy(model.module)
    opt, total = gw.Optimizer(model, [gw.freeze("rare.*"), SGD], loss_scale=8), 0

    for sizes in (1, 7), (4, 2):
        shares = torch.randn(sum(sizes), 3, dtype=torch.float64).split(sizes)
        opt.backward(model(shares[rank], rank == 0).mean(), weight=sizes[rank])
        total = total + twin(shares[0], True).sum() + twin(shares[1], False).sum()

    (total / 14).backward()
    torch.testing.assert_close(model.module.rare.bias.grad, twin.rare.bias.grad, rtol=1e-10, atol=0)


@on_ranks(2)
def test_no_sync_around_only_the_forward_pass_with_uneven_counts():
    split = spread("ddp")
    opt = split.optimizer([UNOWNED, SGD])
    micro_batches = parts(split.share(batch(0)), (2, 3)[dist.get_rank()])

    for i, part in enumerate(micro_batches, 1):
        with opt.no_sync(i < len(micro_batches)):
            loss = mean_loss(split.model, part)
        opt.backward(loss, tokens(part))

    assert_gradients(split.model, batch(0))


@on_ranks(2)
def test_one_rank_may_start_its_local_passes_again():
    split = spread("ddp")
    opt = split.optimizer([SGD])
    if dist.get_rank() == 0:
        with opt.no_sync():
            opt.backward(mean_loss(split.model, batch(5)), weight=3)
        opt.zero_grad()

    split.backward(opt, batch(0))

    assert_gradients(split.model, batch(0))


@on_ranks(2)
def test_without_a_wrapper_an_overflow_on_one_rank_clears_the_other_leaves_of_all():
    model = make_model()
    opt = gw.Optimizer(model, [UNOWNED, SGD], loss_scale="dynamic", group=dist.group.WORLD)
    if dist.get_rank() == 1:
        spike_bias(model.head)

    opt.backward(mean_loss(model, batch(0)), weight=3)
    opt.unscale()

    assert all(p.grad is None for p in model.head.parameters())
