"""What happens to `.grad` between two steps: backward passes, `unscale()` and `zero_grad()`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradweld.engine import Engine
from gradweld.errors import RecipeError
from gradweld.gradients import collect, others
from gradweld.gradients.hooks import around_backward
from gradweld.gradients.window import scaled
from gradweld.program.commands import STAGE_SUMS
from gradweld.scaling import GradientScale
from gradweld.tensors.checks import is_freed

# More backward passes than this into a 16-bit `.grad` get a warning.
_NARROW_CALLS = 16


def run(engine: Engine, loss: torch.Tensor, weight: Any, summed: bool, **options: Any) -> None:
    """One weighted backward pass. `options` are those of `Tensor.backward`."""
    scale = engine.loss_scale()
    # As a number, since a tensor of booleans times a float would be only fp32.
    seeded = scaled(loss, scale * (weight * 0 + (weight > 0) if summed else weight))
    if seeded.numel() != 1:
        raise RecipeError(f"the loss must be one number; got shape {tuple(loss.shape)}")
    if engine.hooks is not None:
        engine.hooks.refuse_second_pass()
    _expect(engine, scale, weighted=True)
    engine.running = weight, scale
    try:
        with watched(engine, scale, seeded.grad_fn):
            seeded.backward(**options)  # type: ignore[no-untyped-call]
    finally:
        engine.running = None, None
    _declare(engine, weight)


def scale(engine: Engine, loss: torch.Tensor, watch: bool = True) -> torch.Tensor:
    """The loss times the loss scale. Without `watch`, the caller surrounds the pass itself."""
    engine.refuse_late_weight()
    factor = engine.loss_scale()
    result = scaled(loss, factor)
    _expect(engine, factor, weighted=False)
    if watch:
        root, thread = loss.grad_fn, threading.get_ident()
        around_backward(result, lambda: _begin(engine, factor, root, thread))
    return result


def add_weight(engine: Engine, weight: Any) -> None:
    """Adds the weight of a backward pass that the caller has run."""
    engine.refuse_late_weight()
    engine.follow_groups()
    engine.borrowed.catch_up()
    if engine.borrowed.source is not None and not engine.borrowed.is_true:
        # The pass was another optimizer's, and this weight takes the place of that one's.
        engine.window.went_through(engine.borrowed.source.loss_scale)
        engine.borrowed.reset()
    _declare(engine, weight)
    engine.window.expects_weight = True


@contextmanager
def watched(engine: Engine, scale: float, root: Any = None) -> Iterator[None]:
    """Surrounds backward passes, to learn whether they fail and which optimizers they reach."""
    end = _begin(engine, scale, root, threading.get_ident())
    try:
        yield
    except BaseException:
        engine.window.notice_failure()
        others.abandon_pass()
        raise
    end()


def unscale(engine: Engine) -> None:
    table, window, topology = engine.table, engine.window, engine.table.topology
    if engine.hooks is not None:
        raise RecipeError(
            "update_in_backward=True leaves no gradient for unscale(). Turn that off, or put the "
            "edit in the recipe as a gradient transform"
        )
    if window.is_true:
        return
    status = None if topology.alone else engine.new_status()
    try:
        found = _checked_scale(engine)
    except BaseException:
        if status is not None:
            status.withdraw()
        raise
    own_weight = found.weight
    if status is not None:
        status.must_match(b"unscale", b"unscale")
        status.scale = found
        status.tell_group(np.zeros(len(table.params)))
        status.tell_stages(np.zeros(STAGE_SUMS))
    passes = window.passes or (None if found.is_true else found.lender)
    if window.passes is not None:
        window.passes.mean_weight = found.weight
    factor = found.factors(table.settings.average, topology.replicas or topology.group.size)[0]
    tensors = table.tensors + [parameter.tensor for parameter in table.frozen]
    # Frozen parameters too, since `clip_grad_norm_(model.parameters())` reads their gradients.
    others.unscale(tensors if found.arrived else (), factor, passes)
    if table.pipeline.ties:
        collect.share_ties(table)
    window.make_true(own_weight, found.loss_scale)


def zero_grad(engine: Engine, set_to_none: bool) -> None:
    engine.notice_outside_skip()
    engine.scaler_waiting = False
    table = engine.table
    if engine.freezer is not None:
        frozen = table.frozen if engine.freezer.has_stepped else ()
        engine.freezer.discard({p.tensor: p.name for p in frozen if p.tensor.grad is not None})
    tensors = [tensor for group in table.param_groups for tensor in group["params"]]
    for tensor in tensors + [parameter.tensor for parameter in table.frozen + table.idle]:
        if set_to_none or (tensor.grad is not None and is_freed(tensor.grad)):
            tensor.grad = None
        elif tensor.grad is not None:
            # A gradient that is part of a graph, as after create_graph=True, must leave it.
            (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()
    table.topology.wrappers.discard_unreduced()
    engine.window.discard(zeroed=not set_to_none)
    if not engine.borrowed.is_idle:
        engine.borrowed.reset()


def _expect(engine: Engine, scale: float, weighted: bool) -> None:
    engine.follow_groups()
    if not engine.borrowed.is_idle:
        engine.borrowed.catch_up()
    engine.window.expect_backward(scale, weighted)


def _begin(engine: Engine, scale: float, root: Any, thread: int) -> Callable[[], None]:
    window = engine.window
    engine.borrowed.thread = thread
    tell_others = others.begin_pass(window.begin_pass(scale), engine.borrowed, root, thread)

    def end() -> None:
        window.end_pass()
        tell_others()

    return end


def _declare(engine: Engine, weight: Any) -> None:
    window = engine.window
    window.declare(weight)
    if window.calls == _NARROW_CALLS + 1:
        if any(g is not None and g.dtype.itemsize < 4 for g in window.gradients()):
            engine.outcomes.warn_once(
                "narrow",
                f"more than {_NARROW_CALLS} backward passes are being summed in a 16-bit "
                ".grad, which loses accuracy (0.5% at 16, 13% at 512). gw.accumulate(k), with "
                "a step() after each, sums in fp32",
            )


def _checked_scale(engine: Engine) -> GradientScale:
    engine.refresh(advance=False)
    gradients = engine.window.gradients()
    for param, gradient in zip(engine.table.params, gradients, strict=True):
        if gradient is not None and gradient.dtype is torch.float16:
            raise RecipeError(
                f"the gradient of {param.name} is fp16, in which unscale() would lose small "
                "values. Keep the weights in fp32 or bf16, or put the edit in the recipe"
            )
    if engine.table.topology.wrappers.holds_unreduced():
        raise RecipeError(
            "unscale() needs the whole batch's gradient, but FSDP2 still holds a part. Run the "
            "last micro-batch outside no_sync()"
        )
    found = engine.scale_of(gradients)
    found.arrived = any(gradient is not None for gradient in gradients)
    return found
