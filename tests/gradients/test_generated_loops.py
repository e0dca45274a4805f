"""Random loops over three parts of a model, each with its own optimizer, against plain torch."""

import copy
import random
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import gradweld as gw
from tests.gradients.parts import RATE, Dies, error, layers, rows, sgd
from tests.models import flat

SCALES = [None, None, 64, gw.DynamicScale(init_scale=4, growth_interval=1)]
SEEDS = pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)], ids=["few", "many"]
)


def gradient(module):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


def loss_through(modules, data, rng):
    model = nn.Sequential(*modules)
    if rng.random() < 0.8:
        return error(model, data)
    reentrant = rng.random() < 0.5
    return error(
        lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant), data
    )


def scale_one(model):
    for p in model[1][0].parameters():
        if p.grad is not None:
            p.grad.data.mul_(3)


EDITS = [
    lambda model: None,
    lambda model: clip_grad_norm_(model.parameters(), 0.01),
    lambda model: error(model, rows(99)).backward(),
    lambda model: model[0][2].zero_grad(),
    scale_one,
]


def sound_window(model, twin, opt, average, rng):
    """After each pass, every gradient is that of one pass of plain torch over the items so far."""
    weights = [rng.choice([0, 1, 3, 8, 40]) for _ in range(rng.randint(0, 3))] + [rng.randint(1, 9)]
    total = sum(weights) if rng.random() < 0.3 else None
    held = [gradient(part) for part in twin]
    before = {p: p.grad for p in twin.parameters()}
    terms = []
    for number, weight in enumerate(weights, 1):
        path = [0, *(i for i in (1, 2) if rng.random() < 0.6)]
        data = rows(rng.randrange(1000), weight)
        loss, way = loss_through([model[i] for i in path], data, rng), rng.randrange(3)
        is_local = number < len(weights) and rng.random() < 0.2
        with opt.no_sync() if is_local else nullcontext():
            if way == 0 and total is None and weight:
                opt.scale(loss * weight).backward()
                opt.add_weight(weight)
            else:
                opt.backward(loss * weight if way == 1 else loss, weight, way == 1, total=total)
        terms += [(path, data)] * (weight > 0)

        for p in twin.parameters():
            p.grad = None if before[p] is None else before[p].clone()
        if terms:
            whole = sum(error(nn.Sequential(*(twin[i] for i in p)), x) * len(x) for p, x in terms)
            (whole / (sum(weights[:number]) if average else 1)).backward()
        if number == len(weights) or not (is_local or total):
            assert_close(gradient(model[0]) / opt.scale(torch.ones(())), gradient(twin[0]))
            assert_close(gradient(model[1:]), gradient(twin[1:]))
    return any(each.any() for each in held)


@SEEDS
def test_a_sound_loop_reads_and_edits_the_whole_batchs_gradient(seeds):
    added_to = 0
    for seed in seeds:
        rng = random.Random(seed)
        model = nn.Sequential(*map(layers, range(3)))
        twin, average, loss_scale = copy.deepcopy(model), rng.random() < 0.8, rng.choice(SCALES)
        first = sgd("gradweld", model[0], average=average, loss_scale=loss_scale)
        ours = [first, *(sgd(rng.choice(["gradweld", "torch"]), part) for part in model[1:])]
        theirs = [sgd("torch", part) for part in twin]
        try:
            for _ in range(5):
                added_to += sound_window(model, twin, first, average, rng)
                edit, set_to_none = rng.choice(EDITS), rng.random() < 0.7
                if loss_scale or rng.random() < 0.3:
                    first.unscale()
                edit(model)
                edit(twin)
                # The last part is stepped only now and then, and so holds gradients meanwhile.
                for i in rng.sample(range(count := rng.choice([2, 3])), count):
                    for opt, part in (ours[i], model[i]), (theirs[i], twin[i]):
                        opt.step()
                        rng.choice([opt, part]).zero_grad(set_to_none)
                assert_close(flat(model), flat(twin))
        except BaseException as failure:
            failure.add_note(f"seed {seed}")
            raise

    assert added_to > len(seeds) / 2


class Part:
    """A module, its optimizer, and the test's own account of its true gradient."""

    def __init__(self, number, rng):
        self.module = layers(number)
        self.is_gradweld = number == 0 or rng.random() < 0.5
        self.loss_scale = rng.choice(SCALES) if self.is_gradweld else None
        options = {"loss_scale": self.loss_scale} if self.is_gradweld else {}
        self.opt = sgd("gradweld" if self.is_gradweld else "torch", self.module, **options)
        # The weight of its open window, and whether `unscale()` has been called in that.
        self.weight, self.unscaled = 0, False
        self.forget()

    def forget(self):
        # What no window will rescale, and by each window's owner the sum of weighted gradients.
        self.final, self.sums = None, {}
        # The owners of the open windows that may refuse a further pass, because of this gradient.
        self.disturbed = set()
        # Its step may be refused; its step must be refused; it is torch's, and cannot be refused.
        self.is_doubtful = self.is_spoilt = self.is_unknown = False

    @property
    def has_gradient(self):
        return self.final is not None or bool(self.sums)

    def value(self):
        final = torch.zeros_like(flat(self.module)) if self.final is None else self.final
        return final + sum(total / owner.weight for owner, total in self.sums.items())

    def fix(self, owner):
        if owner in self.sums:
            share = self.sums.pop(owner) / owner.weight
            self.final = share if self.final is None else self.final + share

    def disturb(self, by=None):
        """Other code than `by`'s window changes the gradient."""
        for owner in self.sums.keys() - {by}:
            self.disturbed.add(owner)
            self.fix(owner)


class Loop:
    def __init__(self, seed):
        self.rng, self.time, self.counts = random.Random(seed), 0, Counter()
        self.parts = [Part(number, self.rng) for number in range(3)]

    def run(self, length):
        actions = {self.weighted: 7, self.plain: 1, self.step: 5, self.clear: 3, self.unscale: 1}
        actions |= {self.edit: 0.7, self.fail: 0.3}
        for self.time in range(1, length):
            action = self.rng.choices(list(actions), list(actions.values()))[0]
            self.excused, before = False, self.weights()
            try:
                action(self.rng.choice(self.parts))
            except gw.RecipeError:
                if not self.excused:
                    raise
                assert torch.equal(self.weights(), before)
                self.counts["refused"] += 1
                for part in self.parts:
                    self.clear(part)
            for part in self.parts:
                if not (part.loss_scale or part.is_unknown):
                    assert_close(gradient(part.module), part.value())

    def weights(self):
        return torch.cat([flat(part.module) for part in self.parts])

    def loss(self, part, dies=False):
        """A loss through `part` and maybe others, and its true gradient for each of them."""
        path = [each for each in self.parts if each is part or self.rng.random() < 0.4]
        modules, data = [each.module for each in path], rows(self.time)
        twin = nn.Sequential(*(layers(0) for _ in path))
        twin.load_state_dict(nn.Sequential(*modules).state_dict())
        error(twin, data).backward()
        gradients = dict(zip(path, map(gradient, twin), strict=True))
        if dies:
            model = nn.Sequential(*modules)
            return error(lambda x: model(Dies.apply(x.clone().requires_grad_())), data), gradients
        return loss_through(modules, data, self.rng), gradients

    def reach(self, part, by):
        part.disturb(by)
        if by is not part and part.loss_scale:
            part.is_doubtful = True
            part.is_spoilt |= part.weight > 0 and not part.unscaled

    def close(self, owner):
        for part in self.parts:
            part.fix(owner)
            part.disturbed.discard(owner)
        owner.weight, owner.unscaled = 0, False

    def weighted(self, part, dies=False):
        part = part if part.is_gradweld else self.parts[0]
        (loss, gradients), weight = self.loss(part, dies), self.rng.randint(2, 40)
        is_late = part.unscaled or part in part.disturbed or (part.has_gradient and not part.weight)
        self.excused = is_late or any(part in each.disturbed for each in self.parts)
        with pytest.raises(torch.OutOfMemoryError) if dies else nullcontext():
            part.opt.backward(loss, weight)

        assert not is_late
        part.weight += weight
        for each, found in gradients.items():
            self.reach(each, part)
            each.disturbed.discard(part)
            each.sums[part] = each.sums.get(part, 0) + weight * found
        if dies:
            for each in self.parts:
                each.is_unknown |= part in each.sums
                each.is_doubtful |= part in each.sums
            part.is_spoilt = True
            self.close(part)

    def fail(self, part):
        self.weighted(part, dies=True)

    def plain(self, part):
        loss, gradients = self.loss(part)
        loss.backward()
        for each, found in gradients.items():
            self.reach(each, None)
            each.final = found if each.final is None else each.final + found

    def edit(self, part):
        if part.has_gradient:
            for p in part.module.parameters():
                p.grad.mul_(0.7)
            part.disturb()
            part.final = part.final * 0.7

    def unscale(self, part):
        if part.is_gradweld and part.has_gradient:
            self.excused = part.is_doubtful
            part.opt.unscale()
            assert not part.is_spoilt
            part.unscaled = True
            if not part.is_unknown:
                assert_close(gradient(part.module), part.value())

    def clear(self, part):
        holder = self.rng.choice([part.opt, part.module])
        holder.zero_grad(set_to_none=self.rng.random() < 0.7)
        self.close(part)
        part.forget()

    def step(self, part):
        self.excused, before = part.is_doubtful, flat(part.module)
        if not part.has_gradient and part.loss_scale:
            # Gradients that were zeroed in place have not been through the loss scale.
            part.opt.zero_grad()
        part.opt.step()

        assert not part.is_spoilt
        if not part.is_unknown:
            assert_close(flat(part.module) - before, -RATE * part.value())
        self.counts["of another's window"] += bool(part.sums.keys() - {part})
        if part.is_gradweld and part.has_gradient:
            # A loss scale may still be on these gradients, and nothing says which.
            part.is_spoilt = bool(part.loss_scale and part.weight and not part.unscaled)
            part.is_doubtful = True
        self.close(part)
        if self.rng.random() < 0.85:
            self.clear(part)


@SEEDS
def test_in_any_loop_each_step_is_the_true_update_or_is_refused(seeds):
    counts = Counter()
    for seed in seeds:
        loop = Loop(seed)
        try:
            loop.run(60)
        except BaseException as failure:
            failure.add_note(f"seed {seed}, action {loop.time}")
            raise
        counts += loop.counts

    assert counts["of another's window"] > len(seeds)
    assert counts["refused"] > len(seeds)
