"""The other optimizers in this process, gradweld's and torch's, and what this one owes them.

torch keeps no list of its optimizers. The first weighted or scaled backward pass therefore searches
the process for them once, and later ones are noted as they are built.
"""

from __future__ import annotations

import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradweld.errors import RecipeError
from gradweld.gradients.borrowed import Borrowed, Passes
from gradweld.gradients.tamper import is_clear
from gradweld.scaling import GradientScale
from gradweld.tensors import dtensor

# Plain dicts of weak references, by id: another thread may add to one while it is read.
_everyone: dict[int, weakref.ref[Borrowed]] = {}
freezers: dict[int, weakref.ref[Freezer]] = {}
_of_torch: Any = WeakIdKeyDictionary()
# For each parameter that is updated in the backward pass, the handle of that hook.
updating_hooks: Any = WeakIdKeyDictionary()
# The handle of our hook on the step of every torch optimizer, once there is one.
step_hooks: list[Any] = []
_last_steps: Any = weakref.WeakKeyDictionary()
_clock = itertools.count(1)


def add(borrowed: Borrowed) -> Borrowed:
    _note(_everyone, borrowed)
    return borrowed


def take_over(tensors: Iterable[torch.Tensor]) -> None:
    """Stops an earlier optimizer from updating these in the backward pass.

    It may live on in a scheduler. If it is still in use, its `step()` updates them.
    """
    for tensor in tensors if updating_hooks else ():
        if (handle := updating_hooks.pop(tensor, None)) is not None:
            handle.remove()


def begin_pass(
    passes: Passes, own: Borrowed, root: Any, thread: int
) -> Callable[[], Iterable[Borrowed]]:
    """Call it before a weighted or scaled backward pass from the node `root`, and its result after.

    `thread` is the one that asked for the pass.
    """
    _find_torch_optimizers()
    others = [other for other in _alive(_everyone) if other is not own]
    own.own_pass = number = torch._C._current_graph_task_id()
    for other in others:
        other.before_pass(passes)

    def reached(other: Borrowed) -> bool:
        if number >= 0 and other.own_pass == number:
            # The loss is a sum, of which that optimizer has scaled its own part.
            return False
        # An optimizer of another thread may have had a backward pass of its own meanwhile.
        return other.thread == thread or root is None or _leads_to(root, other.tensors())

    return lambda: [other for other in others if other.after_pass(reached)]


def abandon_pass() -> None:
    """The pass has failed, and others may have got a part of their gradients."""
    for other in _alive(_everyone):
        if other.thread == threading.get_ident():
            other.catch_up()


def unscale(tensors: Sequence[torch.Tensor], factor: Any, passes: Passes | None) -> None:
    """Multiplies the gradients by `factor`, and makes true what else these passes have reached."""
    sharing = [other for other in _alive(_everyone) if passes and other.source is passes]
    for other in sharing:
        other.catch_up()
    done = _multiply(tensors, factor, set())
    for other in sharing:
        if other.source is not passes or other.is_true or other.problem():
            continue
        theirs = other.tensors()
        if not any(t.grad is not None and t.grad.dtype is torch.float16 for t in theirs):
            if (their_factor := _factor(other)) is not None:
                _multiply(theirs, their_factor, done)
                other.is_true = True


class Freezer:
    """An optimizer whose `zero_grad()` also discards the gradients of parameters that it froze."""

    def __init__(self, own: Borrowed) -> None:
        self._own = own
        # Since the last `zero_grad()`. Without a step, the loop means to discard the batch.
        self.has_stepped = False
        self._discarded: dict[torch.Tensor, str] = {}
        # When the window began and ended whose gradients were discarded.
        self._window = 0, 0
        _note(freezers, self)
        watch_torch_optimizers()

    def discard(self, names: dict[torch.Tensor, str]) -> None:
        """These frozen parameters are losing their gradients."""
        self.has_stepped = False
        self._discarded, self._window = names, (self._window[1], next(_clock))

    def refuse_if_lost(self, other: Borrowed) -> None:
        if other is self._own or not self._discarded:
            return
        if _last_steps.get(other, 0) <= self._window[0]:
            lost = [tensor for tensor in other.tensors() if tensor in self._discarded]
            if lost and all(is_clear(tensor.grad) for tensor in lost):
                raise RecipeError(
                    f"{self._discarded[lost[0]]} is frozen in a gw.Optimizer, whose zero_grad() "
                    "has discarded its gradient before this optimizer could use it. Call step() "
                    "on both before zero_grad() on either, or give the first only what it trains"
                )


def check_discarded(stepping: Borrowed) -> None:
    for freezer in _alive(freezers):
        freezer.refuse_if_lost(stepping)
    _last_steps[stepping] = next(_clock)


@functools.cache
def watch_torch_optimizers() -> None:
    """From now on, hears of each torch optimizer that is built, unpickled or stepped."""
    step_hooks.append(register_optimizer_step_pre_hook(_before_torch_step))
    base: Any = torch.optim.Optimizer
    add_group, restore = base.add_param_group, base.__setstate__

    @functools.wraps(add_group)
    def add_param_group(self: Any, param_group: dict[str, Any]) -> None:
        add_group(self, param_group)
        _for_torch(self)
        take_over(param_group["params"])

    @functools.wraps(restore)
    def set_state(self: Any, state: dict[str, Any]) -> None:
        restore(self, state)
        _for_torch(self)

    base.add_param_group, base.__setstate__ = add_param_group, set_state


@functools.cache
def _find_torch_optimizers() -> None:
    watch_torch_optimizers()
    # The collector does not list objects that `gc.freeze()` has set aside.
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    for found in gc.get_objects():
        if issubclass(type(found), torch.optim.Optimizer):
            _for_torch(found)
    if frozen:
        gc.freeze()


def _for_torch(optimizer: Any) -> Borrowed | None:
    """None for a gw.Optimizer, and for a wrapper whose groups are those of another optimizer."""
    if "param_groups" not in vars(optimizer):
        return None
    if optimizer not in _of_torch:
        tensors = functools.partial(_tensors_of, weakref.ref(optimizer))
        _of_torch[optimizer] = add(Borrowed(tensors, average=None))
    found: Borrowed = _of_torch[optimizer]
    return found


def _tensors_of(reference: weakref.ref[Any]) -> list[torch.Tensor]:
    groups = getattr(reference(), "param_groups", ())
    return [tensor for group in groups for tensor in group["params"]]


def _before_torch_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_before_torch_step)(optimizer, args, kwargs)  # type: ignore[no-untyped-call]
    if (borrowed := _for_torch(optimizer)) is None:
        return None
    borrowed.thread = threading.get_ident()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _prepare_torch_step(borrowed)
        return None

    @functools.wraps(closure)
    def checked(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        _prepare_torch_step(borrowed)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


def _prepare_torch_step(borrowed: Borrowed) -> None:
    """Makes the gradients true, since a torch optimizer takes them as they are."""
    if freezers:
        check_discarded(borrowed)
    if borrowed.is_idle or not borrowed.check():
        return
    passes, tensors = borrowed.source, borrowed.tensors()
    assert passes is not None
    if not borrowed.is_true:
        if (factor := _factor(borrowed)) is None and not borrowed.is_plain:
            raise RecipeError(
                "this torch optimizer's gradients come from a gw.Optimizer's weighted backward "
                "pass, whose weight over all ranks is not known yet. Call step() or unscale() on "
                "the gw.Optimizer first, once for each step of this one"
            )
        if factor is not None and not (isinstance(factor, float) and factor == 1):
            _unscale_shared(tensors, factor, passes)
    if passes.table.settings.loss_scale is not None and passes.table.settings.guarded:
        sums = (t.grad.detach().sum() for t in tensors if t.grad is not None)
        if not all(dtensor.whole(total).isfinite() for total in sums):
            # As under GradScaler, the step is skipped: torch leaves out what has no gradient.
            passes.overflowed()
            for tensor in tensors:
                tensor.grad = None
    borrowed.reset()


def _unscale_shared(tensors: Sequence[torch.Tensor], factor: Any, passes: Passes) -> None:
    """A wrapper such as SAM and the optimizer inside it hold the same parameters."""
    own = set(tensors)
    sharing = [other for other in _alive(_everyone) if other.source is passes]
    sharing = [other for other in sharing if own.issuperset(other.tensors())]
    _multiply(tensors, factor, set())
    for other in sharing:
        other.is_true = True


def _factor(borrowed: Borrowed) -> Any:
    """What makes the gradients true, or None if that would need a word from the other ranks."""
    passes, weight = borrowed.source, borrowed.weight
    assert passes is not None
    topology = passes.table.topology
    if not topology.alone and (weight is not None or topology.pipelined):
        weight = passes.mean_weight
        if weight is None or borrowed.offset:
            return None
    average = passes.table.settings.average if borrowed.average is None else borrowed.average
    scale = GradientScale(weight, passes.loss_scale, scaled=True, needs_weight=False, arrived=True)
    return scale.factors(average, topology.replicas or topology.group.size)[0]


def _multiply(tensors: Sequence[torch.Tensor], factor: Any, done: set[int]) -> set[int]:
    """Skips the gradients whose id is in `done`, and adds the others to it."""
    parts = []
    for tensor in tensors:
        if (gradient := tensor.grad) is not None and id(gradient) not in done:
            if gradient.requires_grad:
                # After create_graph=True, the graph must lead to the true gradient too.
                with torch.enable_grad():
                    tensor.grad = gradient * factor
            else:
                parts.append(dtensor.local(gradient))
            done.add(id(tensor.grad))
    if isinstance(factor, torch.Tensor):
        for part in parts:
            part.mul_(factor.to(part.device))
    elif parts and factor != 1:
        torch._foreach_mul_(parts, factor)
    return done


def _leads_to(root: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether one of the tensors is a leaf of the graph below the node `root`."""
    wanted, seen, nodes = set(tensors), {None, root}, [root]
    for node in nodes:
        if getattr(node, "variable", None) in wanted:
            return True
        new = {below for below, _ in node.next_functions} - seen
        seen |= new
        nodes += new
    return False


def _note(known: dict[int, Any], thing: Any) -> None:
    key = id(thing)
    known[key] = weakref.ref(thing, lambda _: known.pop(key, None))


def _alive(known: dict[int, Any]) -> list[Any]:
    return [thing for reference in list(known.values()) if (thing := reference()) is not None]
