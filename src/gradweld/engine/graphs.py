"""Recording a step into the CUDA graph that is being captured. It updates nothing yet."""

from __future__ import annotations

import torch

from gradweld.engine.averages.followers import Followers
from gradweld.engine.gradients import collect
from gradweld.engine.gradients.window import STEP
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.observer import StepCall
from gradweld.engine.outcome import was_applied
from gradweld.engine.replays import Replays
from gradweld.engine.step import Engine, release
from gradweld.errors import RecipeError
from gradweld.interop import cuda
from gradweld.runtime.execute.captured import refusal
from gradweld.runtime.program.commands import Call


def capture(engine: Engine) -> None:
    table, store, executors = engine.table, engine.store, engine.executors
    outcomes, followers = engine.outcomes, engine.observer(Followers)
    with cuda.outside_capture():
        engine.refuse_if_swapped("step()")
        engine.refresh(advance=False)
        engine.check_start()
        engine.choose_seed()
        if followers is not None:
            followers.prepare(is_stepping=True)
            followers.write_teachers()
        engine.refresh(advance=False)
        _refuse_unfit(engine)
        store.lent.recall()
    call = StepCall(engine.variant(True), engine.gradient_scale(STEP), engine.window.gradients())
    if engine.window.overflows:
        call.gradients = collect.with_overflow(call.gradients, engine.window.overflows)
    with cuda.outside_capture():
        store.check_tensors(0, len(table.params))
        gradients = engine.binder.bind(call.gradients)
        if not (arrived := store.tensors.gradients.found):
            raise refusal("a step without gradients", "Capture the backward pass before it")
        call.scale.arrived = True
        outcomes.tell_graphs()
        traced = store.traces.of(engine.absences.with_idle(call.variant, arrived, None))
        program = executors.program(table.params, traced, table.settings.backend)
        if program.device is None:
            raise refusal("a step unless all parameters are on one CUDA device, and use Triton")
        replays = outcomes.replays or Replays(store, engine.progress, program)
        sources, has_weight = executors.sources(table.params), call.scale.weight is not None
        call.executors.append(replays.prepare(program, sources, gradients, has_weight))
    _record(call)
    # A gradient may be a copy that only this call holds.
    replays.kept += [copy for copy in gradients if copy is not None and engine.window.overflows]
    if followers is not None:
        followers.written(call, was_applied(call.variant, call.executors, table.settings, 0.0))
        replays.kept += followers.tensors()
    outcomes.replays = replays
    engine.window.end()


def _refuse_unfit(engine: Engine) -> None:
    """Refuses whatever needs Python in each step."""
    table, recipe = engine.table, engine.table.recipe
    if table.settings.always_in_backward:
        raise refusal("update_in_backward=True", "Turn that off")
    if not engine.team.topology.alone or table.sharded:
        raise refusal("a step on several ranks, which agree on it through the host")
    if table.settings.dynamic is not None:
        advice = "Give loss_scale a number, or compute in bf16"
        raise refusal("a dynamic loss scale, which the host changes between steps", advice)
    if recipe.holder is not None:
        advice = "Capture one opt.backward for each micro-batch, and then one step()"
        raise refusal(f"{recipe.transforms[recipe.holder]!r}, whose steps differ", advice)
    for transform in recipe.periodic.values():
        raise refusal(f"{transform!r}, whose steps differ")
    if engine.observer(Monitor) is not None:
        raise refusal("gw.monitor(), which records each step on the host")
    if engine.store.allocator.shared:
        raise refusal("counters in shared memory, which other processes change")
    for param, gradient in zip(table.params, engine.window.gradients(), strict=True):
        if gradient is not None and (gradient.layout is not torch.strided or gradient.is_conj()):
            raise refusal(f"the sparse or lazily conjugated gradient of {param.name}")


def _record(call: StepCall) -> None:
    (executor,) = call.executors
    try:
        with cuda.waiting_raises():
            executor.measure(call.scale, 1, None)
            executor.write(None)
    except RecipeError:
        raise
    except RuntimeError as error:
        names = {c.call.name for c in executor.program.commands if isinstance(c, Call)}
        if not names or isinstance(error, torch.OutOfMemoryError):
            raise
        what = f"the call of {' or '.join(sorted(names))}, which may wait for the device"
        raise refusal(what) from error
    finally:
        release(call)
