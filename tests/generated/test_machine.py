"""Random sequences of an optimizer's calls, against a plain model of its contract."""

import dataclasses
import math
import warnings
from contextlib import nullcontext

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import gradweld as gw
from tests.generated.budget import examples
from tests.generated.contract import DYNAMIC, RULES, Contract, Setup, Window
from tests.models import assert_identical, randn, through_disk, unchanged

SHAPES = {"first": (3, 7), "bias": (7,), "expert": (18,)}

setups = st.builds(
    Setup,
    rule=st.sampled_from(list(RULES)),
    scheduled=st.booleans(),
    clip=st.sampled_from([None, "call", "update"]),
    k=st.sampled_from([None, 2, 3]),
    mean_of_calls=st.booleans(),
    average=st.sampled_from([True, True, False]),
    loss_scale=st.sampled_from([None, 96.0, DYNAMIC]),
)


@dataclasses.dataclass
class Batch:
    # The parameters that the loss depends on, and the one whose gradient is not finite.
    used: tuple[str, ...]
    poisoned: str | None
    weight: float
    call: str

    def loss(self, weights, seed):
        terms = {n: (weights[n] - randn(SHAPES[n], seed).to(weights[n])) ** 2 for n in self.used}
        return sum(t.mean() * (math.inf if n == self.poisoned else 1) for n, t in terms.items())


batches = st.builds(
    Batch,
    used=st.sampled_from([tuple(SHAPES), tuple(SHAPES), ("first", "bias"), ("expert",)]),
    poisoned=st.sampled_from([None] * 20 + list(SHAPES)),
    weight=st.sampled_from([1, 3, 0.3, 40, 0]),
    call=st.sampled_from(["mean", "summed", "add_weight", "tensor weight"]),
)
clearings = st.sampled_from(["optimizer", "optimizer", "model", "optimizer in place", "in place"])


class Training(RuleBasedStateMachine):
    def __init__(self, backend, device):
        super().__init__()
        self.backend, self.device = backend, device
        self.checkpoints, self.batches = [], 0

    @initialize(setup=setups)
    def build(self, setup):
        self.setup = setup
        values = {name: randn(shape, -1, device=self.device) for name, shape in SHAPES.items()}
        self.parameters = {name: nn.Parameter(value) for name, value in values.items()}
        self.opt = setup.optimizer(self.parameters, self.backend)
        self.contract, self.window = Contract(setup, self.parameters), Window()
        self.needs_weight = False

    def gradients(self, batch):
        self.batches += 1
        weights = {n: self.contract.weights[n].clone().requires_grad_() for n in batch.used}
        found = torch.autograd.grad(batch.loss(weights, self.batches), list(weights.values()))
        return dict(zip(weights, found, strict=True)), batch.loss(self.parameters, self.batches)

    @rule(batch=batches)
    def backward(self, batch):
        (gradients, loss), opt, window = self.gradients(batch), self.opt, self.window
        stale = window.ended or window.weight is None or window.scale != self.contract.scale
        if stale and not window.is_clear:
            with pytest.raises(gw.RecipeError, match=r"zero_grad|one opt\.backward call"):
                opt.backward(loss, batch.weight)
            return
        if stale:
            window = self.window = Window(window.sums)
        if batch.call == "add_weight":
            opt.scale(loss * batch.weight).backward()
            opt.add_weight(batch.weight)
            self.needs_weight = True
        elif batch.call == "summed":
            opt.backward(loss * batch.weight, batch.weight, summed=True)
        elif batch.call == "tensor weight":
            opt.backward(loss, loss.new_tensor(batch.weight))
        else:
            opt.backward(loss, batch.weight)
        has_run = batch.weight or batch.call == "add_weight"
        window.add(gradients if has_run else {}, batch.weight, self.contract.scale)

    @precondition(lambda self: self.window.is_clear and self.window.weight is None)
    @rule(some=st.lists(batches, min_size=1, max_size=2))
    def backward_without_a_weight(self, some):
        self.window = Window(self.window.sums)
        for batch in some:
            gradients, loss = self.gradients(batch)
            (self.opt.scale(loss) if self.setup.loss_scale else loss).backward()
            self.window.add(gradients, None, self.contract.scale)

    @rule()
    def step(self):
        window = self.window
        if window.ended and (window.weight is None or window.is_clear):
            window = self.window = Window(window.sums)
        unweighted = window.sums and window.weight is None and self.needs_weight
        unscaled = window.sums and window.scale is None and self.setup.loss_scale
        if unscaled and not unweighted:
            # Zeros, which went through no loss scale or through any. Both answers are right.
            return
        if window.ended or unweighted:
            with pytest.raises(gw.RecipeError):
                self.opt.step()
            return
        self.opt.step()
        self.contract.step(window)
        window.ended = True

    @rule(how=clearings)
    def zero_grad(self, how):
        in_place = how.endswith("in place")
        if how.startswith("optimizer"):
            self.opt.zero_grad(set_to_none=not in_place)
        else:
            nn.ParameterDict(self.parameters).zero_grad(set_to_none=not in_place)
        sums = self.window.sums if in_place else {}
        self.window = Window({name: torch.zeros_like(total) for name, total in sums.items()})

    @rule(how=clearings, some=st.lists(batches, min_size=1, max_size=3))
    def train(self, how, some):
        """Left to chance, the right order would be rare."""
        self.zero_grad(how)
        for batch in some:
            self.backward(batch)
        self.step()

    @property
    def is_open(self):
        return self.window.weight is not None and not (self.window.ended or self.window.is_clear)

    @rule()
    def flush(self):
        if self.is_open:
            with pytest.raises(gw.RecipeError, match="step"):
                self.opt.flush()
        else:
            self.opt.flush()
            self.contract.flush()

    @rule()
    def save(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            state = through_disk(self.opt.state_dict())
        assert len(caught) == self.is_open
        self.checkpoints.append((state, self.contract.saved()))

    @precondition(lambda self: self.checkpoints)
    @rule(age=st.integers(0, 3), fresh=st.booleans())
    def load(self, age, fresh):
        state, saved = self.checkpoints[-1 - age % len(self.checkpoints)]
        if fresh:
            self.parameters = {n: nn.Parameter(p.detach() * 0) for n, p in self.parameters.items()}
            self.opt = self.setup.optimizer(self.parameters, self.backend)
            self.window, self.needs_weight = Window(), False
        self.contract = saved.saved()
        for name, p in self.parameters.items():
            p.detach().copy_(saved.weights[name])
        self.opt.load_state_dict(state)

    @rule(fails=st.booleans())
    def averaged(self, fails):
        failure = pytest.raises(ZeroDivisionError) if fails else nullcontext()
        with unchanged(self.parameters, self.opt), failure, self.opt.averaged():
            assert_close(self.parameters, self.contract.averaged)
            assert_identical(self.opt.averaged_state_dict(), self.parameters)
            for refused in (self.opt.step, self.opt.flush, self.opt.state_dict):
                with pytest.raises(gw.RecipeError, match="averaged"):
                    refused()
            if fails:
                raise ZeroDivisionError

    @invariant()
    def keeps_the_contract(self):
        assert_close(self.parameters, self.contract.weights)
        assert_close(self.opt.averaged_state_dict(), self.contract.averaged)
        actual, expected = map(dataclasses.asdict, (self.opt.report, self.contract.report))
        if expected["skipped"]:
            assert not math.isfinite(actual.pop("grad_norm"))
            del expected["grad_norm"]
        assert actual == {
            key: pytest.approx(value, rel=1e-10) if isinstance(value, float) else value
            for key, value in expected.items()
        }


def assert_close(actual, expected):
    for name, wanted in expected.items():
        error = (actual[name].detach().cpu() - wanted).abs().max()
        assert error <= 1e-10 * max(wanted.abs().max(), 1), name


@pytest.mark.filterwarnings("ignore:step skipped")
def test_any_sequence_of_calls_keeps_the_contract(backend, device):
    run_state_machine_as_test(
        lambda: Training(backend, device), settings=examples(12, stateful_step_count=30)
    )


@pytest.mark.filterwarnings("ignore:step skipped")
@pytest.mark.parametrize("k", [None, 2])
def test_windows_that_make_no_update_keep_the_contract(k, backend, device):
    """The few random examples of a quick run may have none of total weight 0."""
    machine = Training(backend, device)
    machine.build(Setup("adamw", True, "update", k, True, True, DYNAMIC))

    for weight, poisoned in [(0, None), (0, None), (3, None), (1, "bias"), (0, None), (2, None)]:
        machine.train("optimizer", [Batch(tuple(SHAPES), poisoned, weight, "mean")])
        machine.keeps_the_contract()
