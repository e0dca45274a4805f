"""All the optimizers in this process, gradweld's and torch's, and the rules between them.

`reach` finds the gradients that a weighted pass gives to others, and `Borrowed` keeps their units.
Here a step gets the true gradient from them, or is refused.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradweld.engine.gradients import reach, torch_optimizers
from gradweld.engine.gradients.borrowed import MIXED, RUNNING, Borrowed
from gradweld.engine.gradients.passes import Passes, clock, multiply
from gradweld.engine.gradients.tamper import GradSnapshot, is_clear
from gradweld.engine.gradients.window import Window
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed.topology import Topology
from gradweld.interop.tensors import dtensor
from gradweld.recipe.parameters import Parameter
from gradweld.runtime.scaling import GradientScale

# Plain dicts by id, since another thread may add to one while it is read.
_everyone: dict[int, weakref.ref[Borrowed]] = {}
_of_torch: dict[int, Borrowed] = {}
# Those that stand for parameters that had no optimizer yet when a pass reached them.
_unclaimed: dict[int, weakref.ref[Unclaimed]] = {}
# For each parameter that is updated in the backward pass, a weak method that ends those updates.
updating: Any = WeakIdKeyDictionary()
# The handle of our hook on the step of every torch optimizer, once there is one.
step_hooks: list[Any] = []


def add(borrowed: Borrowed) -> Borrowed:
    _note(_everyone, borrowed)
    return borrowed


def besides(own: Borrowed | None) -> list[Borrowed]:
    _find_torch_optimizers()
    return [other for other in _alive(_everyone) if other is not own]


def take_over(tensors: Iterable[torch.Tensor]) -> None:
    """Stops any earlier optimizer of these parameters from updating in the backward pass.

    It may live on in a scheduler. If it is still in use, its next `step()` resumes that.
    """
    for tensor in tensors if updating else ():
        if (reference := updating.get(tensor)) is not None and (pause := reference()) is not None:
            pause()


class Unclaimed(Borrowed):
    """The parameters that a pass reaches and no optimizer holds, as one may be built after it."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__(lambda: tensors, average=None)
        self.was_claimed = False
        _note(_unclaimed, add(self))


def unclaimed(own: Borrowed, first: reach.Pass) -> Unclaimed | None:
    """Finds such parameters, before the first pass of a window.

    That takes a walk of the graph, so later windows look only if an optimizer did come for them.
    """
    before, looked, own.has_looked = own.unclaimed, own.has_looked, True
    if looked and not (before and before.was_claimed):
        return None
    leaves = first.graph[0].difference(*(other.tensors() for other in besides(before)))
    return Unclaimed(list(leaves)) if leaves else None


def borrow(own: Borrowed, window: Window, scale: GradientScale, topology: Topology) -> None:
    """Checks a gw.Optimizer's step, and puts `scale` in the lender's units if it has no weight."""
    _check_step(own)
    scale.is_true, scale.lender = window.is_true, window.lender
    if own.source is None or scale.weight is not None or scale.is_true or not own.check():
        return
    if window.passes is not None:
        if own.is_plain:
            return
        raise RecipeError(MIXED)
    if not own.is_plain:
        topology.check_known("another optimizer's weight")
    if weighted := set(own.weighted):
        if not all(is_clear(tensor.grad) for tensor in own.tensors() if tensor not in weighted):
            if own.is_plain:
                return
            # A step has one factor for all gradients, and these others are final already.
            make_true(own.weighted, own.known_factor())
    scale.weight, scale.loss_scale, scale.scaled = own.weight, own.loss_scale, True
    scale.is_true, scale.lender = not own.weighted, own.source


def borrow_in_backward(own: Borrowed, scale: GradientScale) -> None:
    """Puts `scale` in the units of the running pass, if that is another optimizer's."""
    for each in reach.running[:]:
        if each.leads_to(own):
            each.passes.was_used_unweighted |= each.weight is None
            scale.weight, scale.loss_scale = each.weight, each.passes.loss_scale
            scale.scaled, scale.lender = True, each.passes


def make_true(tensors: Collection[torch.Tensor], factor: Any) -> None:
    """Multiplies their gradients by `factor`, and tells all optimizers that hold them."""
    everyone, done = _alive(_everyone), set(tensors)
    for other in everyone:
        if not done.isdisjoint(other.weighted):
            other.catch_up()
    multiply(tensors, factor)
    for other in everyone:
        other.leave_out(done)


def claim(tensors: Collection[torch.Tensor]) -> None:
    """A gw.Optimizer has declared a weight of its own for these gradients."""
    for other in _alive(_everyone):
        if other.weighted:
            other.leave_out(set(tensors))


def still_weighted(tensors: list[torch.Tensor], own: Borrowed) -> list[torch.Tensor]:
    """Those of an optimizer's frozen parameters whose gradients nobody else has made true."""
    true: set[torch.Tensor] = set()
    for other in besides(own) if tensors else ():
        if other.lender is not None:
            true.update(set(other.tensors()).difference(other.weighted))
    return [tensor for tensor in tensors if tensor not in true]


def unscale(passes: Passes) -> None:
    """Makes the gradients true that this window's passes have left with other optimizers."""
    reached = [o for o in _alive(_everyone) if o.source is passes and not isinstance(o, Unclaimed)]
    # Where two hold the same parameter, the one that is in use comes first.
    for other in sorted(reached, key=lambda other: -other.stepped):
        other.catch_up()
        if not other.weighted or other.fault() or (factor := other.factor()) is None:
            continue
        # A gw.Optimizer can use fp16 gradients without losing their small values.
        narrow = any(getattr(t.grad, "dtype", None) is torch.float16 for t in other.weighted)
        if not (narrow and other.average is not None):
            make_true(other.weighted, factor)


class Freezer:
    """An optimizer whose `zero_grad()` also discards the gradients of parameters that it froze."""

    def __init__(self, own: Borrowed) -> None:
        self._own = own
        self._last_discard = 0
        listen_to_torch()

    def discarded(self, frozen: list[Parameter]) -> None:
        """These frozen parameters have just lost their gradients."""
        since, self._last_discard = self._last_discard, next(clock)
        # Without a step, the loop means to discard the batch.
        if not frozen or self._own.stepped <= since:
            return
        for other in besides(self._own):
            if other.stepped <= since:
                tensors = other.tensors()
                held = set(tensors)
                if name := next((p.name for p in frozen if p.tensor in held), None):
                    other.discarded = name, GradSnapshot([tensor.grad for tensor in tensors])
                    other.on_involved()


def _check_step(own: Borrowed) -> None:
    """What comes before the step of any optimizer."""
    own.thread = threading.get_ident()
    if own.discarded is not None:
        (name, snapshot), own.discarded = own.discarded, None
        # If a backward pass has reached it since, it steps on that one, as in a GAN.
        if snapshot.all_same([tensor.grad for tensor in own.tensors()]):
            raise RecipeError(
                f"{name} is frozen in a gw.Optimizer, whose zero_grad() has discarded its gradient "
                "before this optimizer could use it. Call step() on both before zero_grad() on "
                "either, or give the first only what it trains"
            )
    for each in reach.running[:]:
        if each.changed(own):
            if not each.is_plain:
                raise RecipeError(RUNNING)
            each.passes.was_used_unweighted |= each.weight is None
    for unclaimed in _alive(_unclaimed) if _unclaimed else ():
        held = set(own.tensors() if unclaimed.weighted else ()).difference(own.weighted)
        if not held.isdisjoint(unclaimed.weighted) and unclaimed.check():
            unclaimed.was_claimed = True
            _hand_over(unclaimed, [tensor for tensor in unclaimed.weighted if tensor in held])


def _hand_over(borrowed: Borrowed, tensors: list[torch.Tensor]) -> None:
    """Leaves these parameters the gradients that an optimizer must get that takes them as final."""
    source = borrowed.source
    assert source is not None
    factor = borrowed.known_factor()
    make_true(set(tensors).intersection(borrowed.weighted), factor)
    skipped = isinstance(factor, float) and factor == 0
    if source.settings.loss_scale is not None and source.settings.guarded:
        if not all(_is_finite(tensor.grad) for tensor in tensors if tensor.grad is not None):
            source.overflowed()
            skipped = True
    # As under GradScaler the step is skipped, for torch leaves out what has no gradient.
    for tensor in tensors if skipped else ():
        tensor.grad = None


def _before_torch_step(optimizer: Any) -> None:
    if (own := _for_torch(optimizer)) is None:
        return
    _check_step(own)
    if own.source is not None:
        inside = torch_optimizers.left_to_inner(optimizer)
        tensors = [tensor for tensor in own.tensors() if tensor not in inside]
        if tensors and own.check():
            shared = set(own.source.waiting).intersection(tensors, own.weighted)
            if shared and not own.is_plain:
                raise RecipeError(
                    "this torch optimizer shares parameters with a gw.Optimizer whose weighted "
                    "window is open. Call unscale() on the gw.Optimizer before either steps"
                )
            _hand_over(own, tensors)
    # Its gradients are final now, and those of a gw.Optimizer inside are that one's to follow.
    own.restart()
    own.end_step()


@functools.cache
def listen_to_torch() -> None:
    def on_parameters(optimizer: Any, tensors: Iterable[torch.Tensor]) -> None:
        if _for_torch(optimizer) is not None:
            take_over(tensors)

    step_hooks.append(torch_optimizers.listen(on_parameters, _before_torch_step))


@functools.cache
def _find_torch_optimizers() -> None:
    listen_to_torch()
    for optimizer in torch_optimizers.existing():
        _for_torch(optimizer)


def _for_torch(optimizer: Any) -> Borrowed | None:
    if (key := id(optimizer)) not in _of_torch and torch_optimizers.has_own_groups(optimizer):
        reference = weakref.ref(optimizer, lambda _: _of_torch.pop(key, None))
        borrowed = Borrowed(lambda: torch_optimizers.tensors(reference()), average=None)
        borrowed.on_involved = lambda: torch_optimizers.involve(reference())
        _of_torch[key] = add(borrowed)
    return _of_torch.get(key)


def _is_finite(gradient: torch.Tensor) -> bool:
    values = torch_private.uncoalesced_values(gradient) if gradient.is_sparse else gradient.detach()
    total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
    return bool(dtensor.whole(total).isfinite())


def _note(known: dict[int, Any], thing: Any) -> None:
    key = id(thing)
    known[key] = weakref.ref(thing, lambda _: known.pop(key, None))


def _alive(known: dict[int, Any]) -> list[Any]:
    return [thing for reference in list(known.values()) if (thing := reference()) is not None]
