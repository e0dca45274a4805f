"""Comparing what made a checkpoint with the optimizer that loads it."""

from __future__ import annotations

from collections.abc import Mapping

from gradweld.params.checkpoint.findings import Findings, labels
from gradweld.params.checkpoint.format import Entry, Saved
from gradweld.params.checkpoint.origin import Describer
from gradweld.params.param import TrainedParam
from gradweld.params.state import StateStore
from gradweld.recipe.arguments import is_sequence

Matched = Mapping[TrainedParam, Entry]


def find_unread(store: StateStore, saved: Saved, matched: Matched, findings: Findings) -> None:
    """A distributed checkpoint leaves out what the new optimizer has not asked for."""
    table, run = store.table, saved.run
    seen = {entry.name for entry in saved.entries}
    seen.update(name for param in matched for name in (param.name, *param.source.all_names))
    lists = filter(is_sequence, (group.get("param_names", ()) for group in saved.groups))
    trained = run.trained if run else [name for each in lists for name in each]
    frozen = {name for parameter in table.frozen for name in parameter.names}
    is_whole = run and saved.is_distributed and not store.team.topology.pipelined
    had_more = len(trained) > len(table.params)
    for name in (name for name in trained if name not in seen):
        # A number, such as "#3", cannot be compared with a name.
        is_comparable = table.named != name.startswith("#")
        if name in frozen:
            findings.problems.append(
                f"the saved run trained {name}, which is frozen here, so its state was not read. "
                "Call opt.unfreeze before get_state_dict"
            )
        elif is_whole and (is_comparable or had_more):
            findings.problems.append(f"{name} is in the checkpoint but is not trained here")

    if run and saved.is_distributed and not run.is_pipeline:
        # A partial load leaves the new optimizer's own state where the checkpoint has none.
        new = [p.name for p in matched if run.trained.keys().isdisjoint(p.source.all_names)]
        if len(new) < len(matched):
            findings.problems += [f"{name} is not in the checkpoint" for name in new]
    for param, entry in matched.items():
        if entry.is_misplaced:
            findings.problems.append(f"{param.name} was saved in another group than it has here")
        # As in torch, a drop-in's user may take state out of a checkpoint.
        if entry.kind.state is not None and (saved.is_distributed or not store.like_torch):
            unread = [key for key in entry.kind.state if key not in (entry.state or ())]
            findings.result.dropped.extend(labels(param.name, unread))
            findings.problems += [_unread(key, param, entry, store) for key in unread]


def _unread(key: str, param: TrainedParam, entry: Entry, store: StateStore) -> str:
    lost = f"{key} of {entry.name} was saved, but"
    if not (param.tensor.requires_grad or entry.state):
        return f"{lost} torch loads no state while requires_grad is off. Turn it off after the load"
    if store.like_torch and not entry.state:
        return f"{lost} the optimizer's own state_dict() had no place for it. Use get_state_dict"
    return f"{key} of {param.name} {'is missing' if key in param.state else 'has no place here'}"


def find_changed(
    describer: Describer, store: StateStore, saved: Saved, matched: Matched
) -> list[str]:
    """How the recipe's other transforms and the keywords differ from those of the saved run."""
    examples: dict[tuple[tuple[str, ...], ...], str] = {}
    for param, entry in matched.items():
        if entry.kind.transforms is not None:
            pair = tuple(entry.kind.transforms), describer.transforms(param.signature)
            examples.setdefault(pair, param.name)
    found = [
        f"{name} had [{', '.join(theirs)}] beside its rule, and here has [{', '.join(ours)}]"
        for (theirs, ours), name in examples.items()
        if theirs != ours
    ]
    settings = store.table.settings
    for name in ("average", "seed") if saved.run else ():
        was, now = getattr(saved.run, name), getattr(settings, name)
        found += [f"{name} was {was}, and here is {now}"] * (None not in (was, now) and was != now)
    return found
