"""What each parameter's state takes from a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.plan import codecs
from gradweld.compiler.trace.frame import STEP
from gradweld.errors import CheckpointError, RecipeError
from gradweld.interop.tensors.overlap import is_alias
from gradweld.params.allocation import Allocator, Writes, count_in, fill
from gradweld.params.checkpoint import sealed, vectors
from gradweld.params.checkpoint.findings import Findings, labels
from gradweld.params.checkpoint.format import BUFFERS, Entry, Saved, is_buffer_key, listed_as
from gradweld.params.checkpoint.groups import GroupsToLoad
from gradweld.params.checkpoint.origin import Describer
from gradweld.params.like_torch.state import count_by_buffer
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.signatures import trace
from gradweld.params.state import StateStore
from gradweld.params.tracked import Entries
from gradweld.recipe.chain import Signature
from gradweld.recipe.stages import Average
from gradweld.recipe.transform import Stage

_NO_COUNT = "it holds no count of updates, so the recipe's schedule would start over"


class StatesToLoad:
    """All memory is allocated at once, but nothing changes until `commit`."""

    def __init__(
        self,
        store: StateStore,
        saved: Saved,
        matched: Mapping[TrainedParam, Entry],
        findings: Findings,
        groups: GroupsToLoad,
    ) -> None:
        self.store = store
        self.table = table = store.table
        self.saved = saved
        self.foreign = saved.progress is None
        self._findings = findings
        self._groups = groups
        self.traces, self.signatures = trace(table, store.team, table.groups, groups.forms)
        self.describer = Describer(table.recipe, self.traces)
        self._allocator = Allocator(self.traces, table.settings, 0)
        # While nobody else has the present state tensors, they take the saved values. Until
        # `commit` that is only noted here, by parameter and key.
        self.writes: dict[tuple[TrainedParam, str], Writes] = {}
        self.states = {
            param: self._state(param, signature, matched.get(param))
            for param, signature in zip(table.params, self.signatures, strict=True)
        }
        self._match_buffers()
        self.others = copy.deepcopy(saved.others, {id(t): t for t in table.tensors})

    def commit(self) -> None:
        store = self.store
        for (param, key), writes in self.writes.items():
            if key in self.states[param]:
                fill(writes)
        for param, state in self.states.items():
            store.state.pop(param.tensor, None)
            if state:
                store.state[param.tensor] = Entries(state)
        if store.like_torch:
            for key in [key for key in store.state if not isinstance(key, torch.Tensor)]:
                del store.state[key]
        store.state.update(self.others)
        store.rebuild((self.traces, self.signatures))

    def _match_buffers(self) -> None:
        """The averages of buffers may be in another parameter's state here than they were."""
        pairs = ((p, item) for p in self.table.params for item in p.state.items())
        ours = {key: (param, value.shape) for param, (key, value) in pairs if is_buffer_key(key)}
        problems, result, found = self._findings.problems, self._findings.result, set()
        for param, state in self.states.items():
            for key in list(filter(is_buffer_key, state)):
                if key in ours and getattr(state[key], "shape", None) == ours[key][1]:
                    found.add(key)
                    continue
                problems.append(f"{key} has {'another shape' if key in ours else 'no place'} here")
                result.dropped.extend(labels(param.name, [key]))
                del state[key]
        for mass in self._left_live():
            for param in (param for param in self.table.params if mass in param.state):
                self.states[param][mass] = torch.tensor(-1.0, dtype=torch.float64)
            found.update(key for key in ours if listed_as(key) == mass)
        for key in (key for key in ours if key not in found):
            problems.append(f"{key} is missing")
            result.new.extend(labels(ours[key][0].name, [key]))

    def _left_live(self) -> set[str]:
        """The key of the mass, for each average that in format 1 had no statistics by default."""

        def is_set(key: str) -> bool:
            return any(state.get(key) for state in self.states.values())

        averages = () if self.saved.run else self.table.recipe.averages.values()
        own = (t.definition.prefix(t.arguments) for t in averages if t.arguments["buffers"] is None)
        masses = {listed_as(prefix + BUFFERS) for prefix in own if is_set(prefix + Average.moves)}
        # With `allow_partial_load`, a mass that was not saved has kept the template's 0.
        return {mass for mass in masses if not is_set(mass)}

    def _state(
        self, param: TrainedParam, signature: Signature, entry: Entry | None
    ) -> dict[str, Any]:
        saved = dict((entry and entry.state) or {})
        own = {state.key for state in self.traces.states[signature]}
        if entry is not None and entry.kind.state is not None and self.saved.is_distributed:
            # A partial load leaves the new optimizer's own values where the checkpoint has none.
            keys = (*own, *filter(is_buffer_key, saved))
            unsaved = {key for key in keys if listed_as(key) not in entry.kind.state}
            unsaved |= set(map(codecs.scale_key, unsaved))
            saved = {key: value for key, value in saved.items() if key not in unsaved}
        others = {
            key: _moved(sealed.opened(saved.pop(key)), param.tensor)
            for key in list(saved)
            if key not in own and self._is_other_codes(key, param)
        }
        rule = self.table.groups[param.group].definition
        for key in rule.opaque_state:
            if not self._fits_opaque(param, entry, others.get(key)):
                self._findings.result.new.extend(labels(param.name, [key]))
                others[key] = ()
        if self.store.like_torch and saved and "step" in own:
            count_by_buffer(saved, own)
        saved = {key: value for key, value in saved.items() if value is not None}
        if torch.nn.parameter.is_lazy(param.tensor):
            # Its state can be checked only once it has a shape.
            return others | {key: _moved(value, param.tensor) for key, value in saved.items()}
        if self.store.like_torch:
            others = {key: _cast(value, param.tensor) for key, value in others.items()}
        return self._own_state(param, signature, entry, saved) | others

    def _fits_opaque(self, param: TrainedParam, entry: Entry | None, value: Any) -> bool:
        """Whether the rule can go on from this state, whose structure only it knows."""
        group, shape = self.table.groups[param.group], tuple(param.tensor.shape)
        rule = group.definition
        if entry is None or not self._groups.same_rule(group, entry.group):
            return False
        if entry.kind.shape is not None and tuple(entry.kind.shape) != shape:
            problem = f"{param.name} was saved with shape {tuple(entry.kind.shape)}, not {shape}"
        elif (value is not None or param.tensor.requires_grad) and not rule.opens(value):
            problem = f"the state of {param.name} is missing or damaged"
        else:
            return value is not None
        self._findings.problems.append(problem)
        return False

    def _is_other_codes(self, key: Any, param: TrainedParam) -> bool:
        """Whether the key is one that no program uses but a load must keep, such as a wrapper's."""
        if not self.store.like_torch:
            return key in self.saved.other_keys or is_buffer_key(key)
        rule = self.table.groups[param.group].definition
        taken = {state.key for state in rule.states(param.tensor.ndim)} if not self.foreign else ()
        rests = (rest for rest, _ in codecs.RESTS.values())
        return not (key in taken or key in rests or codecs.is_blocked(key))

    def _own_state(
        self, param: TrainedParam, signature: Signature, entry: Entry | None, saved: dict[str, Any]
    ) -> dict[str, Any]:
        if entry is None and param.source.is_constant:
            return {}
        if entry is None:
            self._findings.problems.append(f"{param.name} is not in the checkpoint")
            if not param.tensor.requires_grad:
                keys = [state.key for state in self.traces.states[signature]]
                self._findings.result.new.extend(labels(param.name, keys))
                return {}
        elif not saved and (
            self.foreign
            or self.store.like_torch
            or entry.state is not None
            or entry.kind.state == []
            or not param.tensor.requires_grad
        ):
            # The parameter had no gradient yet, and so no state.
            return self._completed(param, signature, {})
        if self.foreign and saved.keys() == {"momentum_buffer"}:
            # torch's SGD and Muon count no steps. That the first has been made is what matters.
            saved["step"] = 1
            if not self.store.like_torch and self.table.groups[param.group].scheduled:
                self._findings.problems.append(_NO_COUNT)

        values, states = self.table.groups[param.group], self.traces.states[signature]
        needed, idle = {state.key for state in states}, []
        if entry is not None and not self.foreign:
            _mend_cast_codes(param, entry, saved, self.saved.is_distributed)
            # A momentum that was set to 0 leaves its buffer behind, as in torch.
            links = (
                link for link in self.traces.links(signature) if link.position == values.position
            )
            declared = next(links).states.values()
            idle = [s for s in declared if s.key in saved and s.key not in needed]
        format = self._allocator.format_of(param, signature, tuple(idle))

        unfit = set() if entry is None else self._under_another_view(param, signature, entry)
        is_switch = entry is not None and not self._groups.same_rule(values, entry.group)
        continued = not is_switch
        if entry is not None and is_switch:
            alike = values.definition.continues.get(self._groups.saver(values, entry.group), ())
            (link,) = (x for x in self.traces.links(signature) if x.position == values.position)
            unfit |= {state.key for state in link.states.values()} - {*alike}
            unfit |= set() if (continued := bool(alike)) else {STEP.key}
        sources: dict[str, dict[str, Any]] = {}
        found: dict[str, dict[str, Any]] = {}
        for key in (key for key in format.specs if not codecs.is_blocked(key)):
            sources[key] = {k: saved.pop(k) for k in (key, codecs.scale_key(key)) if k in saved}
            if key in unfit:
                continue
            if key in sources[key] and (fitted := self._saved(param, format, key, sources[key])):
                found[key] = fitted
            elif entry and not entry.is_retuned and key not in sources[key] and key in needed:
                self._findings.problems.append(f"{key} of {param.name} is missing")
        # A weight that was never rounded exactly has no rest, which is a rest of zero.
        lacking = needed - found.keys()
        if entry is not None and lacking:
            # State that only shares a name with another rule's was never there to be damaged.
            extended = continued and not any(
                map(sources.get, lacking - unfit if is_switch else lacking)
            )
            lacking |= self._bound_to(lacking, signature, {*found}, extended)
        for key in (key for key in sources if key in lacking):
            self._findings.result.new.extend(labels(param.name, [key]))
            self._findings.result.dropped.extend(labels(param.name, sources[key]))
        self._findings.problems += [f"{key} of {param.name} has no place here" for key in saved]
        self._findings.result.dropped.extend(labels(param.name, saved))
        loaded = {k: v for key in found if key not in lacking for k, v in found[key].items()}
        return self._completed(param, signature, loaded)

    def _under_another_view(
        self, param: TrainedParam, signature: Signature, entry: Entry
    ) -> set[str]:
        """The state whose shapes were those of other matrices."""
        theirs, ours = entry.kind.view, self.describer.view(signature)
        if theirs is None or ours in (None, theirs):
            return set()
        self._findings.problems.append(
            f"{param.name} was saved under {theirs}, and here has {ours}"
        )
        return {state.key for state in self.traces.states[signature] if state.shaped is not None}

    def _bound_to(
        self, lacking: set[str], signature: Signature, found: set[str], extended: bool
    ) -> set[str]:
        """What must start afresh with the lacking state, as a transform's state is one whole.

        Fresh moments under an old count, or beside old moments, would make far too large a step.
        `extended` says that the rule goes on from the saved one, with more state, as amsgrad has.
        """
        bound: set[str] = set()
        for link in self.traces.links(signature):
            keys = {state.key for state in link.states.values()}
            if link.definition.stage is Stage.RULE:
                if extended and keys & found and STEP.key in found:
                    continue
                keys.add(STEP.key)
            if keys & lacking:
                bound |= keys & found
        return bound

    def _completed(
        self, param: TrainedParam, signature: Signature, loaded: dict[str, Any]
    ) -> dict[str, Any]:
        """Allocates the rest now, so that `commit` has nothing left that could fail."""
        waits = self.store.defers or torch.nn.parameter.is_lazy(param.tensor)
        if not loaded and (waits or not param.tensor.requires_grad):
            return loaded
        format = self._allocator.format_of(param, signature)
        if missing := [k for k in format.specs if k not in loaded and not codecs.is_blocked(k)]:
            starts = self.store.initial(param, signature)
            for key in missing:
                loaded |= self._fitted(param, format, key, starts, copy=False)
        return loaded

    def _saved(
        self, param: TrainedParam, format: ParamFormat, key: str, source: dict[str, Any]
    ) -> dict[str, Any]:
        kinds = (torch.Tensor, int, float) if format.specs[key].extent == SCALAR else torch.Tensor
        try:
            if not isinstance(source[key], kinds):
                raise RecipeError(f"{key} of {param.name} is not a tensor with values")
            # Trainers load what they have just saved; that needs no copy.
            if all(is_alias(value, param.state.get(name)) for name, value in source.items()):
                own = {name: param.state[name] for name in source}
                return self._fitted(param, format, key, own, copy=False)
            return self._fitted(param, format, key, source, copy=True)
        except RecipeError as error:
            self._findings.problems.append(str(error))
            return {}

    def _fitted(
        self, param: TrainedParam, format: ParamFormat, key: str, source: dict[str, Any], copy: bool
    ) -> dict[str, Any]:
        if format.specs[key].extent == SCALAR:
            return {key: count_in(source, key, param)}
        writes = self.writes[param, key] = []
        reuse = None if self.store.is_shared else writes
        return self._allocator.fitted(param, format, key, source, copy, reuse)


def _cast(value: Any, weight: torch.Tensor) -> Any:
    """torch gives the tensors in a parameter's state that parameter's type."""
    is_real = isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim
    return value.to(weight.dtype) if is_real and weight.is_floating_point() else value


def _moved(value: Any, weight: torch.Tensor) -> Any:
    """A copy of other code's state, with its tensors on the weight's device."""
    if isinstance(value, torch.Tensor):
        # torch keeps its counts of steps on the host.
        return value.detach().to(weight.device if value.ndim else value.device, copy=True)
    if type(value) is dict:
        return {key: _moved(item, weight) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, weight) for item in value)
    return copy.deepcopy(value)


def _mend_cast_codes(
    param: TrainedParam, entry: Entry, saved: dict[str, Any], is_distributed: bool
) -> None:
    """torch casts saved int8 codes to the dtype that it has to fill, as if they were values."""
    if not saved or any(getattr(value, "dtype", None) is torch.int8 for value in saved.values()):
        return
    if entry.kind.has_codes and not (is_distributed and any(map(codecs.is_blocked, saved))):
        raise CheckpointError(
            f"the state of {param.name} was saved as int8 and has been cast on the way, by "
            "torch.distributed.checkpoint or torch.optim. Load it with state_dtype=torch.int8"
        )
    vectors.restore_codes(saved, entry.kind.has_codes)
