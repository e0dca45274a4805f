"""What happens to `.grad` between two steps: backward passes, `unscale()` and `zero_grad()`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradweld.engine.gradients import collect, others, reach
from gradweld.engine.gradients.tamper import all_clear
from gradweld.engine.gradients.window import scaled
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop.autograd import around_backward
from gradweld.interop.tensors.checks import is_freed
from gradweld.runtime.scaling import GradientScale

# More backward passes than this into a 16-bit `.grad` get a warning.
_NARROW_CALLS = 16


def run(engine: Engine, loss: torch.Tensor, weight: Any, summed: bool, **options: Any) -> None:
    """One weighted backward pass. `options` are those of `Tensor.backward`."""
    scale = _loss_scale(engine)
    # As a number, since a tensor of booleans times a float would be only fp32.
    seeded = scaled(loss, scale * (weight * 0 + (weight > 0) if summed else weight))
    if seeded.numel() != 1:
        raise RecipeError(f"the loss must be one number; got shape {tuple(loss.shape)}")
    if engine.hooks is not None:
        engine.hooks.refuse_second_pass()
    _expect(engine, scale, weighted=True)
    end = _begin(engine, scale, weight, seeded.grad_fn, threading.get_ident())
    engine.running, failed = (weight, scale), True
    try:
        seeded.backward(**options)  # type: ignore[no-untyped-call]
        failed = False
    finally:
        engine.running = None, None
        end(failed)
    _declare(engine, weight)
    if engine.outcomes.monitor is not None:
        engine.outcomes.monitor.loss.add(engine.window, seeded, weight, scale)


def scale(engine: Engine, loss: torch.Tensor, watch: bool = True) -> torch.Tensor:
    """The loss times the loss scale. Without `watch`, the caller surrounds the pass itself."""
    engine.refuse_late_weight()
    factor = _loss_scale(engine)
    result = scaled(loss, factor)
    _expect(engine, factor, weighted=False)
    if watch:
        root, thread = loss.grad_fn, threading.get_ident()
        around_backward(result, lambda: _begin(engine, factor, None, root, thread))
    return result


def add_weight(engine: Engine, weight: Any) -> None:
    """Adds the weight of a backward pass that the caller has run."""
    engine.refuse_late_weight()
    engine.follow_groups()
    borrowed = engine.borrowed
    borrowed.catch_up()
    if borrowed.source is not None and borrowed.weighted:
        # The pass was another optimizer's, and this weight takes the place of that one's.
        borrowed.refuse_failed_pass()
        engine.window.went_through(borrowed.source)
        borrowed.restart()
    others.claim(engine.table.tensors)
    _declare(engine, weight)
    engine.window.expects_weight = True


def before_schedule(engine: Engine) -> None:
    """Starts the window of a pipeline's last stage. Inside `watched`, that would lose the pass."""
    _expect(engine, _loss_scale(engine), weighted=False)


@contextmanager
def watched(engine: Engine, scale: float) -> Iterator[None]:
    """Surrounds a host's passes, to learn whether they fail and which optimizers they reach."""
    end = _begin(engine, scale, None, None, threading.get_ident())
    try:
        yield
    except BaseException:
        end(True)
        raise
    end(False)


def unscale(engine: Engine) -> None:
    table, window = engine.table, engine.window
    if engine.hooks is not None:
        raise RecipeError(
            "update_in_backward=True leaves no gradient for unscale(). Turn that off, or put the "
            "edit in the recipe as a gradient transform"
        )
    if window.is_true:
        return
    found, own_weight = engine.true_scale(lambda: _checked_scale(engine))
    factor = found.factors(table.settings.average, table.topology.averaged_over)[0]
    factor = factor if found.arrived else 1.0
    others.make_true(table.tensors, factor)
    if window.passes is not None:
        window.passes.exchanged = found
        others.unscale(window.passes)
    if found.lender is None:
        # `clip_grad_norm_(model.parameters())` reads the gradients of frozen parameters too.
        frozen = [parameter.tensor for parameter in table.frozen]
        others.make_true(others.still_weighted(frozen, engine.borrowed), factor)
    if table.pipeline.ties:
        collect.share_ties(table)
    window.make_true(own_weight, found.loss_scale, found.lender)


def zero_grad(engine: Engine, set_to_none: bool) -> None:
    engine.notice_outside_skip()
    engine.scaler_waiting = False
    table = engine.table
    frozen = table.frozen and [p for p in table.frozen if p.tensor.grad is not None]
    tensors = [tensor for group in table.param_groups for tensor in group["params"]]
    for tensor in tensors + [parameter.tensor for parameter in table.frozen + table.idle]:
        if set_to_none or (tensor.grad is not None and is_freed(tensor.grad)):
            tensor.grad = None
        elif tensor.grad is not None:
            # A gradient that is part of a graph, as after create_graph=True, must leave it.
            (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()
    table.topology.wrappers.discard_unreduced()
    engine.window.discard(zeroed=not set_to_none)
    engine.borrowed.restart()
    if engine.freezer is not None:
        engine.freezer.discarded(frozen)


def _loss_scale(engine: Engine) -> float:
    passes = engine.window.passes
    if passes is not None and passes.has_overflowed and passes.waiting:
        # Another optimizer has lowered the scale, but a window must end with the one it began with.
        if not all_clear(engine.window.gradients()):
            return passes.loss_scale
    return engine.loss_scale()


def _expect(engine: Engine, scale: float, weighted: bool) -> None:
    engine.follow_groups()
    engine.borrowed.catch_up()
    engine.window.expect_backward(scale, weighted)


def _begin(
    engine: Engine, scale: float, weight: Any, root: Any, thread: int
) -> Callable[[bool], None]:
    """Call it before a pass from the node `root`, and its result after, with True on a failure."""
    window, own = engine.window, engine.borrowed
    is_first = window.passes is None
    this = reach.Pass(window.begin_pass(scale, weight), weight, root, thread)
    # A loss may have several terms that went through `scale`. The first speaks for all.
    is_repeat = own.own_pass == this.number >= 0
    own.thread, own.own_pass = thread, this.number
    if is_first:
        own.unclaimed = others.unclaimed(own, this)
    if not is_repeat and (rest := others.besides(own)):
        this.begin(rest)

    def end(failed: bool) -> None:
        if failed:
            window.fail_pass()
        this.end(failed)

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
