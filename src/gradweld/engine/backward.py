"""The ways to run a weighted backward pass, and `zero_grad()`, which discards them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradweld.engine import passes
from gradweld.engine.gradients import leaves, others
from gradweld.engine.gradients.snapshot import Snapshot
from gradweld.engine.gradients.sweeps import Number
from gradweld.engine.gradients.weights import checked_weight, nonzero, plus, scaled
from gradweld.engine.gradients.window import (
    ADD_WEIGHT,
    BACKWARD,
    SCALED_PASS,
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
    plan: tuple[Any, int] | None = None,
    is_only: bool = False,
    **options: Any,
) -> None:
    """One weighted backward pass. `options` are those of `Tensor.backward`.

    `is_last=False` says that another pass is sure to follow. `adds_weight=False` is for a further
    loss of the items that the last pass has counted. `plan` is the total weight and the number of
    passes that a trainer expects. Unlike a wrong `total`, a plan that fails only costs a sweep.
    `is_only` promises that the window has no other pass, and that nobody reads its gradients.
    """
    window, peers, topology = engine.window, engine.peers, engine.peers.require("a weight")
    is_wrapped = peers.is_wrapped
    reduces = is_wrapped and topology.wrappers.will_reduce(window.forward_was_local)
    # A rank that has left `join()` answers only between DDP's passes, so the weight comes after.
    is_late = is_wrapped and bool(joins.entered)
    try:
        weight, inputs = checked_weight(weight), _listed(options)
        _check_loss(loss)
        if engine.begun is not None:
            if isinstance(weight, float) and weight == 0:
                return
            raise RecipeError(SECOND_PASS)
        if topology.stages.size > 1:
            raise RecipeError("in a pipeline, opt.run_schedule runs the backward passes")
        sums = passes.admit(engine, BACKWARD)
        adds_weight = adds_weight or window.weight is None
        so_far = plus(window.weight, weight) if adds_weight else window.weight
        total = _checked_total(engine, total, so_far)
        # Comparing tensors would wait for their device.
        is_only = is_only or (type(total) is type(weight) is float and total == weight)
    except BaseException as error:
        if reduces and not is_late and window.total is None:
            peers.withdraw(error)
        raise

    # Whether `.grad` is to be true after this pass.
    completes = is_last and not window.is_in_no_sync and (reduces or not is_wrapped)
    is_planned = plan is not None and (window.calls == 0 or sums.is_planned) and not is_late
    is_as_planned = plan is not None and is_planned and window.calls + adds_weight == plan[1]
    if is_late or not adds_weight or not engine.table.settings.average:
        divisor = sums.divisor
    elif total is not None:
        divisor = _divisor_in_advance(engine, b"total", total)
        sums.is_fixed = not sums.others.origin.is_local
    elif plan is not None and is_planned and (is_as_planned or not completes):
        divisor = _divisor_in_advance(engine, b"plan", checked_weight(plan[0]))
    else:
        divisor, is_planned = _running_divisor(engine, so_far, completes), False
    sums.is_planned = is_planned
    adds_nothing = isinstance(weight, float) and weight == 0
    if adds_nothing and topology.alone and not topology.wrappers.exist:
        sums.divide_by(divisor)
    else:
        # As a number, since a tensor of booleans times a float would be only fp32.
        share = (weight * 0 + (weight > 0)) if summed else weight
        seed = sums.loss_scale * share / divisor
        is_plain = isinstance(seed, float) and seed == 1
        sums.others.origin.weight = so_far
        sums.count_if_small(weight, divisor if total is not None or is_planned else so_far)
        before = passes.begin(engine, divisor, adds_nothing, reduces)
        try:
            sums.follow(loss, None if inputs is None else inputs.__contains__)
            if topology.wrappers.exist and inputs is None:
                sums.follow_wrappers(topology.wrappers)
            engine.is_in_only_pass = is_only and topology.alone and not is_wrapped
            (loss if is_plain else scaled(loss, seed)).backward(**options)  # type: ignore[no-untyped-call]
        except BaseException:
            passes.fail(engine, before)
            raise
        finally:
            engine.is_in_only_pass = False
        passes.end(engine, is_wrapped and not reduces)
    if is_late and completes and engine.table.settings.average:
        sums.divide_by(nonzero(peers.mean(b"so far", so_far)))
    window.total = total
    if adds_weight:
        is_true = completes or is_as_planned or (total is not None and not is_late)
        window.is_partial = engine.table.settings.average and not is_true
    passes.declare(engine, BACKWARD, so_far, adds_weight)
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
            sums = passes.admit(engine, SCALED_PASS)
            reduces = peers.is_wrapped and engine.team.topology.wrappers.will_reduce(
                window.forward_was_local
            )
            if window.total is not None:
                raise RecipeError("a window with total= takes only passes of opt.backward")
            sums.others.origin.weight, sums.is_planned, sums.has_scaled_pass = None, False, True
            # The loss may have terms beside this one, which no hook can divide.
            before = passes.begin(engine, passes.divisor_of_sum(engine) or 1.0, False, reduces)
            after_backward(functools.partial(end, before, peers.is_wrapped and not reduces))
        sums.follow(loss, torch_private.will_accumulate)
        if engine.team.topology.wrappers.exist:
            sums.follow_wrappers(engine.team.topology.wrappers)
        return scaled(gradient, sums.loss_scale / factor / sums.divisor)

    def end(before: Snapshot, is_unreduced: bool, failed: bool) -> None:
        if failed:
            passes.fail(engine, before)
        else:
            passes.end(engine, is_unreduced)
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
    sums = passes.admit(engine, ADD_WEIGHT)
    so_far = plus(window.weight, weight)
    _checked_total(engine, None, so_far)
    is_last = not (window.is_unreduced if peers.is_wrapped else window.is_in_no_sync)
    if divisor := passes.divisor_of_sum(engine):
        sums.divide_by(divisor)
    elif is_last:
        sums.divide_by(nonzero(peers.mean(b"so far", so_far) if peers.is_wrapped else so_far))
    window.is_partial = not (is_last or divisor)
    sums.count_if_small(weight, so_far)
    window.expects_weight = True
    passes.declare(engine, ADD_WEIGHT, so_far)


def run_schedule(engine: Engine, schedule: Any, weight: Any, args: Any, kwargs: Any) -> Any:
    window, peers, has_loss = engine.window, engine.peers, pipeline.has_loss(schedule)
    if not engine.team.topology.pipelined:
        raise RecipeError("run_schedule needs an optimizer that was built with stages=")
    peers.require("a weight")
    try:
        weight = float(checked_weight(weight)) if has_loss else None
        sums = passes.admit(engine, BACKWARD)
    except BaseException as error:
        peers.withdraw(error)
        raise
    engine.team.pipeline.modules = pipeline.modules(schedule)
    # Only the last stage knows the weight, but every stage must rescale what it has.
    mean, weight = peers.tell_stages(plus(window.weight, weight) if has_loss else None, weight)
    divisor = passes.divisor_of_sum(engine) or nonzero(mean)
    seed = sums.loss_scale / divisor
    losses: list[Tensor] = []
    sums.accumulates_by_hand = True

    def seeded(loss: Tensor) -> Tensor:
        # The stage's input is a leaf too, whose gradient goes to the stage before as it is.
        sums.follow(loss, lambda leaf: isinstance(leaf, nn.Parameter))
        losses.append(loss.detach())
        return scaled(loss, seed)

    so_far = sums.others.origin.weight = plus(window.weight, weight)
    before = passes.begin(engine, divisor, weight == 0, reduces=True)
    try:
        with pipeline.summing(schedule, seeded, sums.reach):
            output = schedule.step(*args, **kwargs)
    except BaseException:
        passes.fail(engine, before)
        raise
    passes.end(engine, is_unreduced=False)
    passes.declare(engine, BACKWARD, so_far)
    if given := kwargs.get("losses"):
        # A schedule's first run makes a trial call of the loss.
        given[:] = losses[-len(given) :]
    return output


@contextmanager
def no_sync(engine: Engine) -> Iterator[None]:
    window, before = engine.window, engine.window.is_in_no_sync
    window.is_in_no_sync = window.forward_was_local = True
    try:
        with engine.team.topology.wrappers.no_sync():
            yield
    finally:
        window.is_in_no_sync = before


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


def _divisor_in_advance(engine: Engine, topic: bytes, total: Number) -> Number:
    window, peers = engine.window, engine.peers
    assert window.sums is not None
    if window.weight is not None:
        return window.sums.divisor
    return nonzero(peers.mean(topic, total) if peers.is_wrapped else total)


def _running_divisor(engine: Engine, so_far: Number, completes: bool) -> Number:
    """Under a wrapper all replicas have the same divisor, also inside `no_sync()`.

    A pass may mix their gradients even there, as synchronised batch norm does.
    """
    window, peers = engine.window, engine.peers
    assert window.sums is not None
    divisor = window.sums.divisor
    if not peers.is_wrapped:
        return nonzero(so_far) if completes or not window.sums.passes else divisor
    # Under DDP this pass may be one rank's last and another's first, so both messages are needed.
    if window.weight is None and (engine.team.topology.wrappers.ddp or not completes):
        if window.agreed_divisor is None:
            window.agreed_divisor = nonzero(peers.mean(b"first", so_far))
        divisor = window.agreed_divisor
    if completes:
        window.agreed_divisor = None
        return nonzero(peers.mean(b"so far", so_far))
    return divisor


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
    if engine.table.settings.always_in_backward and isinstance(total, float) and total != so_far:
        raise RecipeError(
            "with update_in_backward=True a window is one backward pass, so total= must be its "
            "weight. gw.accumulate(k) can sum several"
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


def _refuse_late_weight(engine: Engine) -> None:
    if engine.table.settings.always_in_backward:
        raise RecipeError(
            "update_in_backward=True needs the weight and the loss scale before the backward "
            "pass. Write opt.backward(loss, weight) in place of scale() and add_weight()"
        )
