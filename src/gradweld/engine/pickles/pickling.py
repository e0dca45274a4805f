"""A whole optimizer as plain data, for `pickle` and `copy.deepcopy`.

The data holds tensors, the user's own objects and built-in types, and no internal class, so the
inside can change without stranding a pickle. It has the groups as they were resolved: the model
may be only half unpickled when the optimizer is, and cannot be looked at again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gradweld.engine.assembly import add_observers
from gradweld.engine.monitor.history import Extent, History, Span, source_of
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.monitor.stats import Stats
from gradweld.engine.pickles import recipes
from gradweld.engine.report import Report
from gradweld.engine.step import Engine
from gradweld.errors import CheckpointError, RecipeError
from gradweld.interop.distributed.collectives import Ranks
from gradweld.interop.distributed.topology import Topology
from gradweld.interop.distributed.wrappers import Wrappers
from gradweld.params.groups import Group
from gradweld.params.param import TrainedParam
from gradweld.params.ramps import Ramp
from gradweld.params.settings import DynamicScale, Settings
from gradweld.params.signatures import find_tuples
from gradweld.params.table import PROGRESS, ParamTable
from gradweld.params.tracked import Entries
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import Definition

VERSION = 3

_SETTINGS = tuple(Settings.__dataclass_fields__)


class _ProcessGroups(tuple[Any, ...]):
    """A process group cannot be copied, so the copies of an optimizer share it."""

    def __deepcopy__(self, memo: Any) -> _ProcessGroups:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return tuple, (tuple(self),)


def describe(engine: Engine) -> dict[str, Any]:
    engine.refuse_saving("copying the optimizer")
    engine.refresh(advance=False)
    table, topology, monitor = engine.table, engine.team.topology, engine.observer(Monitor)
    if topology.pipelined:
        raise RecipeError("a pipeline stage's optimizer cannot be copied. Use its state_dict()")
    numbers = {id(source): i for i, source in enumerate(table.parameters)}
    return {
        "version": VERSION,
        "model": table.model,
        "recipe": recipes.RecipeEntries(table.recipe.entries),
        "settings": plain_settings(table.settings),
        **plain_parameters(table.parameters, table.frozen, table.idle),
        "groups": [
            plain_group(group, [(p.source, p.chain) for p in group.params], numbers)
            | _plain_ramp(group)
            for group in table.groups
        ],
        "param_groups": table.param_groups,
        "state": engine.store.hand_out(),
        "progress": vars(engine.progress),
        "seed": table.seed,
        "report": vars(engine.outcomes.report),
        "warned": engine.outcomes.warned,
        "expects_weight": engine.window.expects_weight,
        "monitor": monitor and _plain_history(monitor.last, monitor.history),
        "ranks": {
            "given": _ProcessGroups(topology.given),
            "axes": _ProcessGroups(topology.group.axes),
            "device": topology.group.device,
            "ddp": topology.wrappers.ddp,
            "fsdp": topology.wrappers.units,
            "facts": (topology.known, topology.replicas, topology.local_under_ddp),
        },
    }


# `legacy` uses these four too, on the objects of released pickles, which have the same attributes.


def plain_settings(settings: Any) -> dict[str, Any]:
    plain = {name: getattr(settings, name) for name in _SETTINGS if hasattr(settings, name)}
    if isinstance(settings.loss_scale, DynamicScale):
        plain["loss_scale"] = vars(settings.loss_scale)
    return plain


def plain_parameters(everyone: list[Parameter], frozen: Any, idle: Any) -> dict[str, Any]:
    numbers = {parameter: i for i, parameter in enumerate(everyone)}
    return {
        "parameters": [vars(parameter) for parameter in everyone],
        "frozen": [numbers[parameter] for parameter in frozen],
        "idle": [numbers[parameter] for parameter in idle],
    }


def plain_group(group: Any, members: list[Any], numbers: Mapping[int, int]) -> dict[str, Any]:
    """A member is (its `Parameter`, its chain). `numbers` is by the first's id."""
    return {
        "rule": group.position,
        "declared": group.declared,
        "written": group.written,
        "borrowed": group.borrowed,
        "params": [(numbers[id(p)], chain) for p, chain in members],
    }


def _plain_ramp(group: Group) -> dict[str, Any]:
    if group.ramp is None:
        return {}
    return {"declared": {**group.declared, "lr": group.own_rate}, "ramp": tuple(group.ramp)}


def plain_monitor(
    last: Any, history: Iterable[Any], skips: Iterable[Any], updates: int, spacing: int
) -> dict[str, Any]:
    def plain(stats: Stats) -> dict[str, Any]:
        return vars(stats) | {"report": vars(stats.report)}

    return {
        "last": None if last is None else plain(last),
        "history": list(map(plain, history)),
        "skips": list(map(vars, skips)),
        "counts": (updates, spacing),
    }


def _plain_history(last: Stats | None, history: History) -> dict[str, Any]:
    spans, counts = history.spans, (history.updates, history.spacing)
    plain = plain_monitor(last, (span.stats for span in spans), history.skips, *counts)
    extents = [(span.last_step, tuple(span.loss), tuple(span.norm)) for span in spans]
    return plain | {"extents": extents, "sources": [span.source for span in spans]}


def _restore_monitor(monitor: Monitor, seen: Mapping[str, Any]) -> None:
    def stats(plain: dict[str, Any]) -> Stats:
        fields: dict[str, Any] = plain | {"report": Report(**plain["report"])}
        return Stats(**fields)

    history, kept = monitor.history, list(map(stats, seen["history"]))
    # Earlier releases kept single steps, and no loss.
    single = ((s.step, (), Extent.of(s.report.grad_norm, s.step)) for s in kept)
    for each, (last_step, loss, norm) in zip(kept, seen.get("extents", single), strict=True):
        history.spans.append(Span(each, last_step, Extent(*loss), Extent(*norm)))
    # Without sources, a span knows where its gradient lay only if its first update was its peak.
    firsts = (
        source_of(s.stats, s.norm.high[0]) if s.norm.high[1] == s.stats.step else None
        for s in history.spans
    )
    sources = zip(history.spans, seen.get("sources", firsts), strict=True)
    history.spans = [replace(span, source=source) for span, source in sources]
    history.skips = [Report(**report) for report in seen["skips"]]
    history.updates, history.spacing = seen["counts"]
    monitor.last = seen["last"] and stats(seen["last"])


def restore(saved: Mapping[str, Any], rule: Definition | None) -> Engine:
    """`rule` is that of a drop-in. It may be a variant of the public rule that the data names."""
    if saved["version"] > VERSION:
        raise CheckpointError("the optimizer was pickled by a newer gradweld. Upgrade gradweld")
    engine = _engine(saved, rule)
    add_observers(engine)
    engine.outcomes.report = Report(**saved["report"])
    engine.outcomes.warned = set(saved["warned"])
    engine.window.expects_weight = saved["expects_weight"]
    if (monitor := engine.observer(Monitor)) is not None:
        _restore_monitor(monitor, saved["monitor"])
    for observer in engine.observers:
        observer.relisted()
    return engine


def _engine(saved: Mapping[str, Any], rule: Definition | None) -> Engine:
    settings, ranks = dict(saved["settings"]), saved["ranks"]
    if isinstance(settings["loss_scale"], dict):
        settings["loss_scale"] = DynamicScale(**settings["loss_scale"])
    group, stages = (Ranks(axes, ranks["device"]) for axes in (ranks["axes"], ()))
    wrappers = Wrappers(ranks["ddp"], ranks["fsdp"])
    topology = Topology(tuple(ranks["given"]), wrappers, group, stages, *ranks["facts"])
    entries: list[Any] = list(map(recipes.completed, recipes.entries(saved["recipe"])))
    recipe = Recipe(entries if rule is None else [replace(entries[0], definition=rule)])
    table = ParamTable(recipe, Settings(**settings), saved["model"])
    table.seed = saved.get("seed", table.seed)
    engine = Engine(table, topology, like_torch=rule is not None)

    given = [Parameter(**plain) for plain in saved["parameters"]]
    groups: list[Group] = []
    for plain in saved["groups"]:
        declared = {**recipe.rules[plain["rule"]].arguments, **plain["declared"]}
        made = engine.roster.new_group(plain["rule"], declared)
        made.written, made.borrowed = plain["written"], plain["borrowed"]
        made.follow(Ramp(*plain["ramp"]) if "ramp" in plain else None)
        # Earlier pickles have a third item, which follows from the recipe.
        made.params += [TrainedParam(0, given[i], chain, 0) for i, chain, *_ in plain["params"]]
        groups.append(made)
    find_tuples(recipe, groups, given)
    table.list_parameters(given, *([given[i] for i in saved[key]] for key in ("frozen", "idle")))
    table.replace_param_groups(saved["param_groups"])
    table.list_groups(groups, table.param_groups)
    engine.window.follow_table([])
    engine.peers.follow_table()

    engine.progress.take(saved["progress"])
    engine.progress.upgrade(table.settings)
    for live in table.param_groups:
        live[PROGRESS] = vars(engine.progress)
    if engine.store.like_torch:
        # A wrapper that was copied beside the optimizer may hold this very dict.
        engine.store.replace(saved["state"])
    # Whatever was pickled beside the optimizer may hold its state tensors.
    state = engine.store.hand_out()
    for key, value in list(saved["state"].items()):
        state[key] = Entries(value) if isinstance(key, torch.Tensor) else value
    engine.refresh(advance=False)
    return engine
