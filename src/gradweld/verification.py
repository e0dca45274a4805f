"""`gw.verify`: checking, on the user's own loop, that the split does not change the update."""

from __future__ import annotations

import copy
import math
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from gradweld.errors import RecipeError
from gradweld.launch.tally import Tally
from gradweld.optimizer import Optimizer
from gradweld.ranks import shards
from gradweld.step.engine import Engine
from gradweld.step.marks import Gradients

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}
_NARROW_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Verification:
    """The split run against the whole one. It is true if they agree."""

    #: Relative L2 errors, over all parameters and ranks, of the gradient and the weight change.
    gradient_error: float
    update_error: float
    #: The limit for the gradient. That for the update is its square root, since a rule like
    #: Adam magnifies the rounding in gradients that are near zero.
    tolerance: float
    #: What is likely to be wrong, if they do not agree.
    causes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.gradient_error <= self.tolerance and self.update_error <= self.tolerance**0.5

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        head = (
            f"{'ok' if self.ok else 'WRONG'}: split and whole differ by {self.gradient_error:.2g} "
            f"in the gradient and {self.update_error:.2g} in the update"
        )
        return "\n".join([head, *(f"  likely cause: {cause}" for cause in self.causes)])


def verify(
    optimizer: Optimizer,
    loop: Callable[[Sequence[Any]], object],
    micro_batches: Sequence[Any],
    whole: Any = None,
    *,
    tolerance: float | None = None,
) -> Verification:
    """Runs `loop(micro_batches)` and `loop([whole])` from the same start, and compares them.

    `loop` is your code for one update: the forward and backward passes and, if you like, the
    step. `whole` is all the data of all replicas as one batch; by default the micro-batches are
    concatenated. Every rank must call this. Model, optimizer and generators are left as they
    were; a torch scheduler is not, so keep it out of `loop`.
    """
    engine = optimizer._engine
    peers = engine.roster.peers
    engine.refuse_if_swapped("verify()")
    peers.check_known("verify()")
    if peers.stages.size > 1:
        raise RecipeError(
            "verify() cannot run a pipeline, whose schedule is fixed to one shape of batch. "
            "Verify the same loss on the unsplit model"
        )
    if engine.window.is_open or engine.roster.progress.held_calls:
        raise RecipeError("verify() needs a fresh window. Call it before a window's first batch")
    micro_batches = list(micro_batches)
    if whole is None:
        whole = _joined([batch for each in peers.group.gather(micro_batches) for batch in each])

    split, joined = _observe(optimizer, loop, micro_batches), _observe(optimizer, loop, [whole])
    # Every replica ran the whole batch, which a sum over replicas counts that many times.
    repeats = 1 if engine.roster.settings.average else peers.replicas or 1
    gradient, alignment = _compare(engine, split.gradient(), joined.gradient(1 / repeats))
    update = _compare(engine, split.change, joined.change)[0] if repeats == 1 else 0.0
    if tolerance is None:
        limits = (_TOLERANCES.get(dtype, _NARROW_TOLERANCE) for dtype in joined.dtypes)
        tolerance = max(limits, default=0.0)
    result = Verification(gradient, update, tolerance)
    if result.ok:
        return result
    return Verification(gradient, update, tolerance, tuple(_causes(engine, split, alignment)))


@dataclass
class _Observation:
    average: bool
    # The true gradients of the calls of step(), summed by weight; by the parameter's number.
    sums: dict[int, torch.Tensor] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)
    declared: bool = False
    change: dict[int, torch.Tensor] = field(default_factory=dict)
    updates: int = 0
    drew: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)

    def see(self, gradients: Gradients, scale: float, tally: Tally) -> None:
        self.weights.append(float(tally.call_weight))
        self.declared |= tally.weight is not None
        factor = scale * (self.weights[-1] if self.average else 1)
        for number, gradient in enumerate(gradients):
            if gradient is not None:
                term = gradient.detach().to_dense().cpu().double() * factor
                self.sums[number] = self.sums[number] + term if number in self.sums else term

    def gradient(self, factor: float = 1.0) -> dict[int, torch.Tensor]:
        total = (sum(self.weights) if self.average else 1) or 1
        return {number: value * (factor / total) for number, value in self.sums.items()}


def _observe(optimizer: Optimizer, loop: Callable[[Any], object], batches: Any) -> _Observation:
    engine = optimizer._engine
    roster = engine.roster
    seen = _Observation(roster.settings.average)
    with _restored(optimizer) as before, _noting_dtypes(roster.model, seen.dtypes):
        generators, updates = _generators(), roster.progress.updates
        engine.observer = seen.see
        loop(batches)
        if not seen.weights:
            optimizer.step()
        if optimizer.report.skipped:
            raise RecipeError(f"verify(): the gradient of {optimizer.report.culprit} is not finite")
        optimizer.flush()
        if not seen.sums:
            raise RecipeError("verify(): the loop left no gradient. It must run the backward pass")
        seen.updates = roster.progress.updates - updates
        seen.drew = not all(map(torch.equal, generators, _generators()))
        for slot in roster.slots:
            seen.change[slot.number] = (
                slot.local.detach().cpu().double() - before[slot.tensor].cpu()
            )
            seen.dtypes.add(slot.tensor.dtype)
    return seen


@contextmanager
def _restored(optimizer: Optimizer) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Clears the gradients, and afterwards puts back all that a training step can change."""
    engine = optimizer._engine
    roster = engine.roster
    roster.peers.wrappers.reshard()
    tensors = [parameter.tensor for parameter in roster.parameters]
    if roster.model is not None:
        tensors += [*roster.model.parameters(), *roster.model.buffers()]
    values = {tensor: shards.local(tensor).detach().clone() for tensor in tensors}
    gradients = {tensor: tensor.grad for tensor in values if tensor.requires_grad}
    state = copy.deepcopy(optimizer.state_dict())
    groups = [dict(group) for group in optimizer.param_groups]
    engine_state, window_state = dict(vars(engine)), dict(vars(engine.window))
    python, numpy = random.getstate(), np.random.get_state()
    devices = sorted({t.device.index for t in map(shards.local, values) if t.is_cuda})
    try:
        with torch.random.fork_rng(devices):
            for tensor in gradients:
                tensor.grad = None
            optimizer.zero_grad()
            yield values
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        optimizer.zero_grad()
        roster.peers.wrappers.reshard()
        for tensor, value in values.items():
            shards.local(tensor).detach().copy_(value)
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        with warnings.catch_warnings(action="ignore"):
            engine.load(state, strict=True, hyperparameters=True)
        for group, old in zip(optimizer.param_groups, groups, strict=True):
            group.update(old)
        vars(engine).update(engine_state)
        vars(engine.window).update(window_state, _hook=engine.window._hook)


@contextmanager
def _noting_dtypes(model: torch.nn.Module | None, dtypes: set[torch.dtype]) -> Iterator[None]:
    """Autocast makes the gradients of fp32 weights only as exact as 16 bits."""

    def note(*_: Any) -> None:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                dtypes.add(torch.get_autocast_dtype(kind))

    handles = [] if model is None else [m.register_forward_pre_hook(note) for m in model.modules()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _generators() -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return [torch.get_rng_state(), *on_gpu]


def _joined(batches: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if all(isinstance(part, int | float) for part in parts):
            raise ValueError("plain numbers cannot be joined")
        return torch.cat([part.to(parts[0].device) for part in parts])

    try:
        return _pytree.tree_map(join, *batches)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(
            f"verify() cannot concatenate the micro-batches ({error}). Pass whole=, with the "
            "data of all replicas as one batch"
        ) from error


def _compare(
    engine: Engine, found: dict[int, torch.Tensor], wanted: dict[int, torch.Tensor]
) -> tuple[float, float | None]:
    """The relative error, and the factor between the two if they point the same way."""
    group, products = engine.roster.peers.group, np.zeros(4)
    for slot in engine.roster.slots:
        a, b = (each.get(slot.number, torch.zeros(())) for each in (found, wanted))
        terms = ((a - b) ** 2, a * a, b * b, a * b)
        products += [float(term.sum()) / (group.size // slot.parts) for term in terms]
    error, own, size, cross = group.reduce(products)
    parallel = own * size > 0 and cross > 0.99999 * math.sqrt(own * size)
    relative = math.sqrt(error / size) if size else math.inf if error else 0.0
    return relative, cross / size if parallel else None


def _causes(engine: Engine, split: _Observation, factor: float | None) -> Iterator[str]:
    model = engine.roster.model
    modules = [] if model is None else [(n, m) for n, m in model.named_modules() if m.training]
    norms = [name for name, module in modules if "BatchNorm" in type(module).__name__]
    if split.updates > 1:
        yield f"the loop made {split.updates} updates, not one. Step once, or use gw.accumulate"
    if split.drew:
        yield "dropout, or other randomness in the loop. Call model.eval() for this check"
    if norms:
        yield f"batch norm ({norms[0]}) takes its statistics from each micro-batch alone"
    if factor is not None and not math.isclose(factor, 1, rel_tol=1e-3):
        yield (
            f"the gradient is {factor:.4g} times the whole batch's: the loop divides by the number "
            "of micro-batches, or fails to, or `summed=` does not fit the loss"
        )
    if not split.declared:
        yield (
            "unweighted means: each micro-batch counts the same, whatever its size. Write "
            "opt.backward(loss, weight=number_of_items)"
        )
    elif not (split.drew or norms or split.updates > 1):
        yield (
            "the weights are not the counts that the loss averages over (padding, shifted labels, "
            "a sum passed as a mean), or the loss couples the items of a batch"
        )
