"""Random loops with three optimizers: each step is the true update, or is refused before it writes.

The test keeps its own account of where each part's gradient came from, in true gradients. From that
it knows the right update, and whether the loop has done anything that excuses a refusal.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradweld as gw
from tests.gradients.parts import RATE, Dies, error, layers, rows, sgd
from tests.models import flat

SCALES = [None, None, 64, gw.DynamicScale(init_scale=4, growth_interval=1)]


@dataclass(eq=False)
class Window:
    owner: "Part"
    # The time and the weight of each pass.
    passes: list = field(default_factory=list)


class Part:
    def __init__(self, number, rng):
        self.module = layers(number)
        self.is_gradweld = number == 0 or rng.random() < 0.5
        self.loss_scale = rng.choice(SCALES) if self.is_gradweld else None
        options = {"loss_scale": self.loss_scale} if self.is_gradweld else {}
        self.opt = sgd("gradweld" if self.is_gradweld else "torch", self.module, **options)
        self.since = 0
        self.forget()

    def forget(self):
        # The sum of the gradients, each times its weight, and the windows that they came from.
        self.total, self.windows, self.window = None, [], None
        # No update is right; a step has used weighted gradients; `unscale()` has been called.
        self.spoiled = self.used = self.unscaled = False
        # The gradient went through no loss scale, or it was made true for this part.
        self.is_plain = self.is_true = False

    def add(self, gradient, window):
        if self.total is not None:
            owner = self.windows[0].owner if self.windows else None
            self.spoiled |= self.used or owner is not (window and window.owner)
        self.total = gradient if self.total is None else self.total + gradient
        self.is_plain |= window is None
        if window is not None and window not in self.windows:
            self.windows.append(window)

    def make_true(self):
        if self.windows and not self.spoiled:
            weight = sum(w for each in self.windows for time, w in each.passes if time > self.since)
            self.total, self.windows, self.is_true = self.total / weight, [], True

    @property
    def may_refuse(self):
        needs_own_pass = self.loss_scale is not None or self.unscaled
        return self.spoiled or self.used or (self.is_plain and needs_own_pass)


class Loop:
    def __init__(self, seed):
        self.rng, self.time, self.counts = random.Random(seed), 0, Counter()
        self.parts = [Part(number, self.rng) for number in range(3)]

    def run(self, length):
        actions = {self.weighted: 6, self.plain: 1, self.step: 6, self.clear: 3, self.unscale: 1}
        actions |= {self.edit: 0.5, self.fail: 0.3}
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

    def weights(self):
        return torch.cat([flat(part.module) for part in self.parts])

    def loss(self, part, dies=False):
        """A loss through `part` and maybe others, and its true gradient for each of them."""
        path = [each for each in self.parts if each is part or self.rng.random() < 0.5]
        model, data = nn.Sequential(*(each.module for each in path)), rows(self.time)
        twin = nn.Sequential(*(layers(0) for _ in path))
        twin.load_state_dict(model.state_dict())
        error(twin, data).backward()
        gradients = [flat(p.grad for p in each.parameters()) for each in twin]
        if dies:
            loss = error(lambda x: model(Dies.apply(x.clone().requires_grad_())), data)
        elif self.rng.random() < 0.2:
            reentrant = self.rng.random() < 0.5
            loss = error(
                lambda x: checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant),
                data,
            )
        else:
            loss = error(model, data)
        self.excused = any(each.unscaled for each in path)
        return loss, dict(zip(path, gradients, strict=True))

    def weighted(self, part, dies=False):
        part = part if part.is_gradweld else self.parts[0]
        (loss, gradients), weight = self.loss(part, dies), self.rng.randint(2, 40)
        is_own = part.total is None or part.windows == [part.window]
        self.excused |= part.may_refuse or not is_own
        if dies:
            with pytest.raises(torch.OutOfMemoryError):
                part.opt.backward(loss, weight)
        else:
            part.opt.backward(loss, weight)
        part.window = part.window or Window(part)
        part.window.passes.append((self.time, 0 if dies else weight))
        for each, gradient in gradients.items():
            each.add(weight * gradient, part.window)
            each.spoiled |= dies
        if dies:
            part.window = None

    def fail(self, part):
        self.weighted(part, dies=True)

    def plain(self, part):
        loss, gradients = self.loss(part)
        loss.backward()
        for each, gradient in gradients.items():
            each.add(gradient, None)

    def edit(self, part):
        if part.total is not None:
            for p in part.module.parameters():
                p.grad.mul_(0.7)
            part.total, part.spoiled = part.total * 0.7, part.spoiled or bool(part.windows)

    def unscale(self, part):
        if part.is_gradweld and part.total is not None and not part.unscaled:
            self.excused = part.may_refuse
            part.opt.unscale()
            for each in self.parts:
                if each is part or each.windows[-1:] == [part.window]:
                    each.make_true()
            part.unscaled, part.window = True, None

    def clear(self, part):
        holder = self.rng.choice([part.opt, part.module])
        holder.zero_grad(set_to_none=self.rng.random() < 0.7)
        is_borrowed = part.is_true or any(window.owner is not part for window in part.windows)
        if is_borrowed or (holder is part.opt and part.is_gradweld):
            part.since = self.time
        part.forget()

    def step(self, part):
        self.excused, before = part.may_refuse, flat(part.module)
        if part.total is None and part.loss_scale:
            # Gradients that were zeroed in place have not been through the loss scale.
            part.opt.zero_grad()
        part.opt.step()

        assert not part.spoiled
        was_weighted, state = bool(part.windows), (part.total, part.windows, part.is_true)
        self.counts["borrowed"] += any(window.owner is not part for window in part.windows)
        part.make_true()
        expected = torch.zeros_like(before) if part.total is None else -RATE * part.total
        torch.testing.assert_close(flat(part.module) - before, expected, rtol=1e-9, atol=1e-13)
        if part.is_gradweld and was_weighted:
            (part.total, part.windows, part.is_true), part.used = state, True
        else:
            part.is_plain, part.is_true = part.total is not None, False
        part.since, part.window = self.time, None
        if self.rng.random() < 0.85:
            self.clear(part)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_each_step_is_the_true_update_or_is_refused(seeds):
    counts = Counter()
    for seed in seeds:
        loop = Loop(seed)
        try:
            loop.run(60)
        except BaseException as failure:
            failure.add_note(f"seed {seed}, action {loop.time}")
            raise
        counts += loop.counts

    assert counts["borrowed"] > len(seeds)
    assert counts["refused"] > len(seeds)
