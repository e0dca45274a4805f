"""What happens to `.grad` between two steps: backward passes, `unscale()` and `zero_grad()`."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.engine.gradients import collect, leaves, others, sweeps
from gradweld.engine.gradients.snapshot import Snapshot
from gradweld.engine.gradients.sums import Sums
from gradweld.engine.gradients.sweeps import Number
from gradweld.engine.gradients.window import (
    ADD_WEIGHT,
    BACKWARD,
    EMPTY,
    SCALED_PASS,
    UNSCALE,
    Event,
    nonzero,
)
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.autograd import after_backward, before_backward
from gradweld.interop.distributed import joins, pipeline
from gradweld.interop.tensors.checks import is_freed

SECOND_PASS = (
    "With update_in_backward=True a window is one backward pass, and the last one has already "
    "updated the weights. Call step() after each; gw.accumulate(k) can sum several"
)


def run(
    engine: Engine,
    loss: Tensor,
    weight: Any,
    summed: bool = False,
    total: Any = None,
    *,
    is_last: bool = True,
    adds_weight: bool = True,
    **options: Any,
) -> None:
    """One weighted backward pass. `options` are those of `Tensor.backward`.

    `is_last=False` says that another pass is sure to follow. `adds_weight=False` is for a further
    loss of the items that the last pass has counted.
    """
    window, peers, topology = engine.window, engine.peers, engine.peers.require("a weight")
    is_wrapped = peers.is_wrapped
    reduces = is_wrapped and topology.wrappers.will_reduce()
    # A rank that has left `join()` answers only between DDP's passes, so the weight comes after.
    is_late = is_wrapped and bool(joins.entered)
    try:
        weight, inputs = checked_weight(weight), _listed(options)
        _check_loss(loss)
        if engine.begun is not None:
            raise RecipeError(SECOND_PASS)
        if topology.stages.size > 1:
            raise RecipeError("in a pipeline, opt.run_schedule runs the backward passes")
        sums = _admit(engine, BACKWARD)
        so_far = _plus(window.weight, weight) if adds_weight else window.weight
        total = _checked_total(engine, total, so_far)
    except BaseException as error:
        if reduces and not is_late and window.total is None:
            peers.withdraw(error)
        raise

    is_last = is_last and not window.is_in_no_sync
    if is_late:
        divisor = _divisor_of_sum(engine) or sums.divisor
    else:
        divisor = _divisor(engine, so_far, total, reduces if is_wrapped else is_last)
    adds_nothing = isinstance(weight, float) and weight == 0
    if adds_nothing and topology.alone and not topology.wrappers.exist:
        sums.divide_by(divisor)
    else:
        share = weight * 0 + (weight > 0) if summed else weight
        seed = sums.loss_scale * share / divisor
        is_plain = isinstance(seed, float) and seed == 1
        sums.others.origin.weight = so_far
        sums.expect(weight, so_far if total is None else total)
        before = _begin_pass(engine, divisor, adds_nothing, reduces)
        try:
            sums.follow(loss, inputs and inputs.__contains__)
            (loss if is_plain else scaled(loss, seed)).backward(**options)  # type: ignore[no-untyped-call]
        except BaseException:
            _fail_pass(engine, before)
            raise
        _end_pass(engine, is_wrapped and not reduces)
    if is_late and reduces and engine.table.settings.average:
        sums.divide_by(nonzero(peers.mean(b"so far", so_far)))
    window.total = total
    window.is_partial = not (is_last or is_wrapped or sums.is_fixed or total is not None)
    _declare(engine, BACKWARD, so_far)
    for observer in engine.observers:
        observer.passed(loss, weight, summed)


def scale(engine: Engine, loss: Tensor) -> Tensor:
    """The loss times the loss scale. The pass that starts from the result joins the window."""
    _refuse_late_weight(engine)
    factor = engine.loss_scale()
    result = scaled(loss, factor)

    def begin(gradient: Tensor) -> Tensor | None:
        window, peers = engine.window, engine.peers
        found, _ = leaves.below([loss])
        if not any(map(torch_private.will_accumulate, found)):
            # `torch.autograd.grad`, which leaves `.grad` alone.
            return None
        # A loss may have several terms that went through `scale`. The first begins the pass.
        if (sums := window.sums) is None or not sums.others.origin.is_running:
            peers.find()
            sums = _admit(engine, SCALED_PASS)
            reduces = peers.is_wrapped and engine.team.topology.wrappers.will_reduce()
            sums.others.origin.weight = None
            before = _begin_pass(engine, sums.divisor, False, reduces)
            after_backward(functools.partial(end, before, peers.is_wrapped and not reduces))
        sums.follow(loss, torch_private.will_accumulate)
        return scaled(gradient, sums.loss_scale / factor / sums.divisor)

    def end(before: Snapshot, is_unreduced: bool, failed: bool) -> None:
        if failed:
            _fail_pass(engine, before)
        else:
            _end_pass(engine, is_unreduced)
            engine.window.advance(SCALED_PASS)

    before_backward(result, begin)
    return result


def add_weight(engine: Engine, weight: Any) -> None:
    """Adds the weight of the passes that the caller has run from `scale`."""
    window, peers, topology = engine.window, engine.peers, engine.peers.require("a weight")
    weight = checked_weight(weight)
    _refuse_late_weight(engine)
    if topology.stages.size > 1:
        raise RecipeError("in a pipeline, give the weight to opt.run_schedule")
    origins = others.origins(engine.table.tensors) if window.sums is None else ()
    if origins and all(origin and origin.weight is not None for origin in origins):
        # The pass was another optimizer's, which has weighed it.
        return
    sums = _admit(engine, ADD_WEIGHT)
    so_far = _plus(window.weight, weight)
    _checked_total(engine, None, so_far)
    is_last = not (window.is_unreduced if peers.is_wrapped else window.is_in_no_sync)
    if divisor := _divisor_of_sum(engine):
        sums.divide_by(divisor)
    elif is_last:
        sums.divide_by(nonzero(peers.mean(b"so far", so_far) if peers.is_wrapped else so_far))
    window.is_partial = not (is_last or peers.is_wrapped or divisor)
    window.expects_weight = True
    _declare(engine, ADD_WEIGHT, so_far)


def run_schedule(engine: Engine, schedule: Any, weight: Any, args: Any, kwargs: Any) -> Any:
    window, peers, has_loss = engine.window, engine.peers, pipeline.has_loss(schedule)
    if not engine.team.topology.pipelined:
        raise RecipeError("run_schedule needs an optimizer that was built with stages=")
    peers.require("a weight")
    try:
        weight = float(checked_weight(weight)) if has_loss else None
        sums = _admit(engine, BACKWARD)
    except BaseException as error:
        peers.withdraw(error)
        raise
    # Only the last stage knows the weight, but every stage must rescale what it has.
    mean, weight = peers.tell_stages(_plus(window.weight, weight) if has_loss else None, weight)
    divisor = _divisor_of_sum(engine) or nonzero(mean)
    seed = sums.loss_scale / divisor
    losses: list[Tensor] = []

    def seeded(loss: Tensor) -> Tensor:
        # The stage's input is a leaf too, whose gradient goes to the stage before as it is.
        sums.follow(loss, lambda leaf: isinstance(leaf, nn.Parameter))
        losses.append(loss.detach())
        return scaled(loss, seed)

    so_far = sums.others.origin.weight = _plus(window.weight, weight)
    before = _begin_pass(engine, divisor, weight == 0, reduces=True)
    try:
        with pipeline.summing(schedule, seeded, sums.reach):
            output = schedule.step(*args, **kwargs)
    except BaseException:
        _fail_pass(engine, before)
        raise
    _end_pass(engine, is_unreduced=False)
    _declare(engine, BACKWARD, so_far)
    if given := kwargs.get("losses"):
        # A schedule's first run makes a trial call of the loss.
        given[:] = losses[-len(given) :]
    return output


@contextmanager
def no_sync(engine: Engine) -> Iterator[None]:
    window, before = engine.window, engine.window.is_in_no_sync
    window.is_in_no_sync = True
    try:
        with engine.team.topology.wrappers.no_sync():
            yield
    finally:
        window.is_in_no_sync = before


def unscale(engine: Engine) -> None:
    table, window, peers = engine.table, engine.window, engine.peers
    if table.settings.update_in_backward:
        raise RecipeError(
            "update_in_backward=True leaves no gradient for unscale(). Turn that off, or put the "
            "edit in the recipe as a gradient transform"
        )
    if window.is_unscaled():
        return
    try:
        engine.refresh(advance=False)
        found = engine.gradient_scale(UNSCALE)
        found.arrived = any(gradient is not None for gradient in window.gradients())
        _check_unscale(engine)
        found.check()
    except BaseException as error:
        peers.withdraw(error)
        raise
    mean = found.weight if engine.team.topology.alone else peers.mean(b"unscale", found.weight)
    if (sums := window.sums) is not None:
        if window.weight is not None and table.settings.average:
            if sums.others.origin.is_local or window.is_unreduced:
                sums.divide_by(nonzero(mean))
        window.is_unreduced = sums.others.origin.is_local = False
    if found.factor != 1:
        sweeps.separate(table.tensors)
        sweeps.multiply(table.tensors, found.factor)
    if sums is not None and table.settings.loss_scale is not None and table.settings.guarded:
        window.overflows = collect.overflows(window.gradients())
    if engine.team.pipeline.ties:
        collect.share_ties(table, engine.team)
    if found.arrived or sums is not None or engine.team.pipeline.ties:
        window.advance(UNSCALE)


def zero_grad(engine: Engine, set_to_none: bool) -> None:
    table = engine.table
    tensors = [tensor for group in table.param_groups for tensor in group["params"]]
    for tensor in tensors + [parameter.tensor for parameter in table.frozen + table.idle]:
        if set_to_none or (tensor.grad is not None and is_freed(tensor.grad)):
            tensor.grad = None
        elif tensor.grad is not None:
            # A gradient that is part of a graph, as after create_graph=True, must leave it.
            (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()
    engine.team.topology.wrappers.discard_unreduced()
    engine.window.discard(zeroed=not set_to_none)


def checked_weight(weight: Any, name: str = "a weight") -> Number:
    if type(weight) is int and weight >= 0:
        return float(weight)
    if isinstance(weight, Tensor) and weight.is_cuda and weight.numel() == 1:
        # Looking at it would wait for the device. A total that is not above 0 makes no update.
        return weight.detach().to(torch.float64, copy=True).reshape(())
    value = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise RecipeError(f"{name} must be one finite number, 0 or more; got {weight!r}")
    return float(value)


def scaled(loss: Any, factor: Number) -> Tensor:
    """`loss * factor`, formed in at least fp32."""
    if not isinstance(loss, Tensor):
        raise RecipeError(f"the loss must be a tensor; got {type(loss).__name__}")
    is_wide = loss.dtype is torch.float32 or loss.dtype is torch.float64
    wide = loss if is_wide else loss.to(torch.promote_types(loss.dtype, torch.float32))
    product: Tensor = wide * (factor.to(wide) if isinstance(factor, Tensor) else factor)
    return product


def _admit(engine: Engine, event: Event) -> Sums:
    engine.follow_groups()
    window = engine.window
    window.admit(event)
    if window.phase is not EMPTY and window.sums is not None:
        return window.sums
    sums, topology = window.begin(engine.loss_scale()), engine.team.topology
    if divisor := _divisor_of_sum(engine):
        sums.divisor, sums.is_fixed = divisor, True
    elif not topology.alone:
        is_averaged = engine.peers.is_wrapped or topology.pipelined
        sums.others.origin.is_local = topology.averaged_over > 1 and not is_averaged
    return sums


def _divisor_of_sum(engine: Engine) -> float | None:
    """With `average=False`, what undoes the mean that the replicas take. Otherwise None."""
    table = engine.table
    return None if table.settings.average else 1 / engine.team.topology.averaged_over


def _divisor(engine: Engine, so_far: Number, total: Number, completes: bool) -> Number:
    """For the coming pass. `completes` says that `.grad` must be true after it.

    Under a wrapper all replicas have the same divisor, also inside `no_sync()`. A pass may mix
    their gradients even there, as synchronised batch norm does.
    """
    sums, peers, is_first = engine.window.sums, engine.peers, engine.window.weight is None
    assert sums is not None
    if not engine.table.settings.average:
        return sums.divisor
    if total is not None:
        sums.is_fixed = not sums.others.origin.is_local
        if not is_first:
            return sums.divisor
        return nonzero(peers.mean(b"total", total) if peers.is_wrapped else total)
    if not peers.is_wrapped:
        return nonzero(so_far) if completes or not sums.passes else sums.divisor
    divisor = sums.divisor
    # Under DDP this pass may be one rank's last and another's first, so both messages are needed.
    if is_first and (engine.team.topology.wrappers.ddp or not completes):
        divisor = nonzero(peers.mean(b"first", so_far))
    return nonzero(peers.mean(b"so far", so_far)) if completes else divisor


def _begin_pass(engine: Engine, divisor: Number, adds_nothing: bool, reduces: bool) -> Snapshot:
    window = engine.window
    assert window.sums is not None
    window.sums.begin_pass(divisor, adds_nothing, reduces and window.is_unreduced)
    return window.begin_pass()


def _end_pass(engine: Engine, is_unreduced: bool) -> None:
    window, settings = engine.window, engine.table.settings
    sums = window.sums
    assert sums is not None
    sums.end_pass()
    sums.passes += 1
    window.is_unreduced = is_unreduced
    # Until the ranks have averaged them, they might not agree on an overflow.
    if sums.others and settings.loss_scale is not None and settings.guarded and not is_unreduced:
        sums.others.drop_if_overflowed()


def _fail_pass(engine: Engine, before: Snapshot) -> None:
    window = engine.window
    sums = window.sums
    assert sums is not None
    sums.end_pass()
    if window.fail_pass(before):
        return
    if window.phase is EMPTY:
        window.discard(zeroed=False)
        return
    # The window goes on without this pass, whose weight the divisor may have already.
    sums.others.origin.weight = window.weight
    if window.weight is not None and not sums.is_fixed and window.total is None:
        if engine.peers.is_wrapped or engine.team.topology.pipelined:
            window.is_unreduced = True
        else:
            sums.divide_by(nonzero(window.weight))
    window.accept_edits()


def _declare(engine: Engine, event: Event, so_far: Number) -> None:
    window = engine.window
    assert window.sums is not None
    window.weight = window.sums.others.origin.weight = so_far
    window.calls += 1
    window.advance(event)


def _plus(so_far: Number, weight: Number) -> Number:
    return weight if so_far is None else so_far + weight


def _checked_total(engine: Engine, total: Any, so_far: Number) -> Number:
    earlier = engine.window.total
    if total is None and earlier is None:
        return None
    total = None if total is None else checked_weight(total, "total")
    is_other = isinstance(total, float) and isinstance(earlier, float) and total != earlier
    if engine.window.weight is not None and (is_other or (total is None) != (earlier is None)):
        raise RecipeError(
            f"total= must be the same in each call of a window; got {total} after {earlier}"
        )
    if isinstance(total, float) and isinstance(so_far, float) and so_far > total * (1 + 1e-6):
        raise RecipeError(
            f"total={total:g} was announced, but this rank's weights add up to {so_far:g} already. "
            "Give their sum as total=, or leave it out"
        )
    return total if earlier is None else earlier


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise RecipeError(f"the loss must be a tensor; got {type(loss).__name__}")
    if loss.numel() != 1:
        raise RecipeError(f"the loss must be one number; got shape {tuple(loss.shape)}")


def _listed(options: dict[str, Any]) -> set[Tensor] | None:
    """The tensors of `inputs=`, which may be an iterator and is then replaced."""
    if (inputs := options.get("inputs")) is None:
        return None
    if isinstance(inputs, Tensor):
        return {inputs}
    if hasattr(inputs, "values"):
        return set(inputs.values())
    options["inputs"] = inputs = tuple(inputs)
    return set(inputs)


def _check_unscale(engine: Engine) -> None:
    table = engine.table
    if engine.window.carried_scale != 1:
        for param in table.params:
            if getattr(param.tensor.grad, "dtype", None) is torch.float16:
                raise RecipeError(
                    f"the gradient of {param.name} is fp16, in which unscale() would lose small "
                    "values. Keep the weights in fp32 or bf16, or put the edit in the recipe"
                )
    if engine.team.topology.wrappers.holds_unreduced():
        raise RecipeError(
            "unscale() needs the whole batch's gradient, but FSDP2 still holds a part. Run the "
            "last micro-batch outside no_sync()"
        )


def _refuse_late_weight(engine: Engine) -> None:
    if engine.table.settings.update_in_backward:
        raise RecipeError(
            "update_in_backward=True needs the weight and the loss scale before the backward "
            "pass. Write opt.backward(loss, weight) in place of scale() and add_weight()"
        )
