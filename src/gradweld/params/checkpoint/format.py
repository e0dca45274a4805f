"""Reading a checkpoint's structure, ours or torch's, and matching its parameters to ours."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradweld.errors import CheckpointError
from gradweld.interop.distributed import checkpoints
from gradweld.interop.tensors import dtensor
from gradweld.params.checkpoint import origin
from gradweld.params.param import TrainedParam
from gradweld.params.progress import FORMAT, Progress
from gradweld.params.roster import Release
from gradweld.params.state import StateStore
from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.recipe.parameters import clean

_NOT_TORCHS_KIND = "the checkpoint is damaged: its groups or state are not torch's kind"

# In the keys of the buffers' averages, which lie in the state of parameters.
BUFFERS = "averaged_buffers"


def is_buffer_key(key: Any) -> bool:
    return isinstance(key, str) and BUFFERS in key


def listed_as(key: str) -> str:
    """In the origin, a buffer's key goes by that of its mass, so that alike layers are one kind."""
    return f"{key.partition(BUFFERS)[0]}{BUFFERS}:mass" if is_buffer_key(key) else key


class Entry(NamedTuple):
    """One parameter in a checkpoint."""

    name: str
    group: Mapping[str, Any]
    # None if the checkpoint lists the parameter without any entry in its state.
    state: Mapping[str, Any] | None
    kind: origin.Kind = origin.Kind()
    # `group` is not the one that it was saved in. A flattened checkpoint gives each of the new
    # optimizer's groups the values of its first parameter.
    is_misplaced: bool = False
    # It is of an earlier version of the recipe's preset, which kept less state.
    is_retuned: bool = False


class Saved:
    def __init__(self, checkpoint: Any, store: StateStore) -> None:
        # Whether a drop-in is loading it.
        self.like_torch = like_torch = store.like_torch
        self.groups, states = _sections(checkpoint)
        # None for a checkpoint of torch's.
        self.progress = _progress(self.groups)
        if any(group.keys() == {"params"} and group["params"] for group in self.groups):
            raise CheckpointError(
                "a group of the checkpoint has no values. In a distributed checkpoint, pipeline "
                "stages overwrite each other's: save and load with "
                "StateDictOptions(flatten_optimizer_state_dict=True)"
            )
        keys = [key for group in self.groups for key in group["params"]]
        states = _rejoined(states, keys) if states is not store.empty_template else states
        offered, store.offered = store.offered, {}
        if offered and self.progress is not None and self.progress.format > 1:
            states = {key: _without(offered, state) for key, state in states.items()}
        # The keys of `state`, and of the dicts in it, that other code than gradweld has put there.
        self.other_keys = {key for group in self.groups for key in recorded(group, "other_keys")}
        origins, run = origin.read(self.groups, self.progress.format if self.progress else 0)
        self.run: origin.RunOrigin | None = run
        self._origins = {id(group): each for group, each in zip(self.groups, origins, strict=True)}
        ahead = (group.get(RULE, {}).get("extra_steps", 0) for group in self.groups)
        self.extra_steps: int = run.extra_steps if run else max(ahead, default=0)
        self.others = {key: states[key] for key in states.keys() - keys}
        for key in self.others:
            names_a_parameter = not keys or isinstance(key, type(keys[0]))
            if names_a_parameter and not (like_torch or key in self.other_keys):
                raise CheckpointError(f"the checkpoint has state for {key!r}, which is in no group")
        if not all(isinstance(states.get(key, {}), Mapping) for key in keys):
            raise CheckpointError(_NOT_TORCHS_KIND)
        # torch.distributed.checkpoint puts names in place of the numbers.
        self._by_name = by_name = all(isinstance(key, str) for key in keys)
        self.is_distributed = by_name or checkpoints.is_caller() or states is store.empty_template
        names = keys if by_name else self._names()
        owners = [group for group in self.groups for _ in group["params"]]
        # A tensor that a group lists twice has one entry.
        entries: dict[Any, Entry] = {}
        for name, group, key in zip(names or (f"#{k}" for k in keys), owners, keys, strict=True):
            entries.setdefault(key, Entry(name, group, states.get(key)))
        self.entries = list(entries.values())
        self.named = names is not None and len({e.name for e in self.entries}) == len(entries)

    def released(self, table: ParamTable) -> list[Release]:
        """The frozen parameters that the saved run had unfrozen."""
        frozen = {parameter.name: parameter for parameter in table.frozen}
        batches, listed = [], {entry.name for entry in self.entries}
        for place, group in enumerate(self.groups):
            names = recorded(group, "released")
            if batch := [frozen[name] for name in names if name in frozen and name in listed]:
                alone, values = (
                    len(names) == len(group["params"]),
                    recorded(group, "released_with"),
                )
                batches.append(Release(batch, dict(values) if alone else None, place))
        return batches

    def goes_by_name(self, table: ParamTable, strict: bool) -> bool:
        return self.named and table.named and not (strict and self._is_renamed(table))

    def match(
        self, table: ParamTable, strict: bool
    ) -> tuple[dict[TrainedParam, Entry], list[Entry]]:
        """The entry of each of our parameters that has one, and the entries that are left."""
        matched, left = self._match(table, strict)
        return {param: self._with_kind(table, param, e) for param, e in matched.items()}, left

    def origin_of(self, group: Mapping[str, Any]) -> origin.GroupOrigin:
        return self._origins[id(group)]

    def add_origin(self, group: Mapping[str, Any], known: origin.GroupOrigin) -> None:
        """For a group that a migration has made in place of a saved one."""
        self._origins[id(group)] = known

    def _with_kind(self, table: ParamTable, param: TrainedParam, entry: Entry) -> Entry:
        kinds, run = self._origins[id(entry.group)].kinds, self.run
        # Where torch has put in names of its own, the origin still has the optimizer's.
        names = [*param.source.all_names] if self._by_name else [entry.name]
        if self._by_name and run and len(run.trained) == len(table.params) and not run.is_pipeline:
            names.append(f"#{param.number}")
        name = next((name for name in (*names, entry.name) if name in kinds), None)
        if name is not None:
            return entry._replace(kind=kinds[name])
        if self._by_name and run and any(name in run.trained for name in names):
            return entry._replace(is_misplaced=True)
        return entry

    def _match(
        self, table: ParamTable, strict: bool
    ) -> tuple[dict[TrainedParam, Entry], list[Entry]]:
        if not self.goes_by_name(table, strict):
            return dict(zip(self._by_position(table), self.entries, strict=True)), []
        params = {name: param for param in table.params for name in param.source.names}
        if self._by_name and (request := checkpoints.request()):
            # The optimizer may have been built on a part of that model, and have other names.
            params |= {name: p for p in table.params for name in request.names.get(p.tensor, ())}
        matched: dict[TrainedParam, Entry] = {}
        left = []
        for entry, bare in zip(self.entries, clean([e.name for e in self.entries]), strict=True):
            param = params.get(entry.name) or params.get(bare)
            if param is None:
                left.append(entry)
            elif param not in matched or not matched[param].state:
                matched[param] = entry
            elif entry.state:
                left.append(entry)
        return matched, left

    def _is_renamed(self, table: ParamTable) -> bool:
        """torch ignores names. A drop-in follows it, unless a name has gone to another position."""
        if not self.like_torch or self._sizes() != [len(group.params) for group in table.groups]:
            return False
        places = {name: param.number for param in table.params for name in param.source.names}
        names = clean([entry.name for entry in self.entries])
        return all(places.get(name, place) == place for place, name in enumerate(names))

    def _sizes(self) -> list[int]:
        return [len(set(group["params"])) for group in self.groups]

    def _names(self) -> list[str] | None:
        if not all("param_names" in group for group in self.groups):
            return None
        for group in self.groups:
            names = group["param_names"]
            if not _is_list_of(names, str) or len(names) != len(group["params"]):
                if self.like_torch:
                    # Code that adds a tensor to a group seldom adds its name.
                    return None
                raise CheckpointError("the checkpoint is damaged: param_names do not fit params")
        return [name for group in self.groups for name in group["param_names"]]

    def _by_position(self, table: ParamTable) -> list[TrainedParam]:
        ours = [len(group.params) for group in table.groups]
        theirs = self._sizes()
        if ours == theirs:
            return table.params
        # Earlier releases left constants out of a drop-in's groups, and a group of only such.
        trained = [sum(not p.source.is_constant for p in g.params) for g in table.groups]
        if theirs == [left for left, size in zip(trained, ours, strict=True) if left or not size]:
            return [param for param in table.params if not param.source.is_constant]
        if theirs == [len(table.params)]:
            # One group is in the order of model.parameters(), which overrides have regrouped.
            params = {param.source: param for param in table.params}
            return [params[parameter] for parameter in table.parameters if parameter in params]
        raise CheckpointError(
            "without names on both sides a checkpoint is matched by position, but its groups hold "
            f"{theirs} parameters and this optimizer's hold {ours}"
        )


def _sections(checkpoint: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Any]]:
    if not isinstance(checkpoint, Mapping):
        raise CheckpointError(
            f"expected an optimizer's state dict; got {type(checkpoint).__name__}"
        )
    for key in ("state", "param_groups"):
        if key not in checkpoint:
            raise CheckpointError(
                f"this is not an optimizer's state dict, or it is truncated: it has no {key!r}. "
                f"Its keys begin {list(checkpoint)[:4]}"
            )
    groups, states = checkpoint["param_groups"], checkpoint["state"]
    if not (
        isinstance(groups, list | tuple)
        and all(isinstance(g, Mapping) and _is_list_of(g.get("params"), int | str) for g in groups)
        and isinstance(states, Mapping)
    ):
        raise CheckpointError(_NOT_TORCHS_KIND)
    for record in (group[RULE] for group in groups if RULE in group):
        if not (
            isinstance(record, Mapping)
            and isinstance(record.get("name"), str)
            and isinstance(record.get("declared", {}), Mapping)
            and _is_list_of(record.get("int8", ()), str)
            and _is_list_of(record.get("released", ()), str)
            and isinstance(record.get("released_with", {}), Mapping)
            and isinstance(record.get("extra_steps", 0), int)
            and _is_list_of(record.get("other_keys", ()), Hashable)
        ):
            raise CheckpointError(f"the checkpoint is damaged: its {RULE} is {record!r}")
    return groups, states


def _rejoined(states: Mapping[Any, Any], keys: Sequence[Any]) -> Mapping[Any, Any]:
    """`dcp.load` puts what is no tensor under the text of a parameter's number."""
    joined = dict(states)
    for key in (key for key in keys if isinstance(key, int) and str(key) in joined):
        if isinstance(joined.get(key), Mapping) and isinstance(joined[str(key)], Mapping):
            joined[key] = {**joined[key], **joined.pop(str(key))}
    return joined


def _without(offered: Mapping[int, Any], state: Any) -> Any:
    if not isinstance(state, Mapping):
        return state
    # torch fills a DTensor in place, and replaces any other value.
    return {k: v for k, v in state.items() if id(v) not in offered or dtensor.is_distributed(v)}


def recorded(group: Mapping[str, Any], key: str) -> Any:
    return group.get(RULE, {}).get(key, ())


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _progress(groups: Sequence[Mapping[str, Any]]) -> Progress | None:
    records = [group[PROGRESS] for group in groups if PROGRESS in group]
    for record in records:
        version = record.get("format") if isinstance(record, Mapping) else None
        if not isinstance(version, int):
            raise CheckpointError(f"the checkpoint is damaged: its format is {version!r}")
        if version > FORMAT:
            raise CheckpointError(
                f"the checkpoint has format {version}, which is newer than this gradweld's "
                f"{FORMAT}. Upgrade gradweld"
            )
        for field in dataclasses.fields(Progress):
            value = record.get(field.name) if version > 0 else None
            kinds = int if field.type == "int" else int | float
            if not isinstance(value, kinds) or not 0 <= value < math.inf:
                raise CheckpointError(f"the checkpoint is damaged: its {field.name} is {value!r}")
    if not records:
        return None
    return Progress(
        **{field.name: records[0][field.name] for field in dataclasses.fields(Progress)}
    )
