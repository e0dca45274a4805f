"""The plan of an optimizer, in words."""

from __future__ import annotations

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradweld.launch import routes
from gradweld.launch.routes import Route
from gradweld.plan import codecs
from gradweld.plan.kernel import Pass
from gradweld.ranks import shards
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.transform import show
from gradweld.step.engine import Engine
from gradweld.step.names import folded, spans, stem
from gradweld.step.roster import Roster
from gradweld.step.state import Slot
from gradweld.trace.frame import Phase

_WIDTH = 80
_HANG = 14
_MOST_NAMES = 32
# A space at which a line must not break.
_TIE = "\N{NO-BREAK SPACE}"


class Explanation(str):
    """Text that a prompt or a notebook shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


class _Treatment(NamedTuple):
    """All that is said of a tensor, but for its name and its group's values."""

    chain: tuple[int, ...]
    dtype: torch.dtype
    passes: tuple[str, ...]
    state: str


def explain(engine: Engine) -> Explanation:
    engine.inputs(advance=False)
    roster = engine.roster
    ways = _routes(roster, Phase())
    lines = list(_summary(roster, ways))
    said: dict[tuple[object, ...], str] = {}
    for title, treatment, groups in _sections(roster, ways):
        slots = [slot for members in groups.values() for slot in members]
        lines += ["", *_wrap(f"{title}: {_size(slots)}, {_dtype(treatment.dtype)}")]
        lines += _field("names", _names(slot.name for slot in slots))
        lines += _recipe(roster, treatment.chain, groups)
        state = f"{treatment.state}: {_bytes(_state_bytes(slots) / _count(slots))}"
        if (first := said.setdefault((treatment.passes, state), title)) != title:
            lines += _field("passes", f"as in {first.lower()}, with the same state")
            continue
        for number, text in enumerate(treatment.passes, start=1):
            lines += _field(f"pass {number}", text)
        lines += _field("state", state)

    waiting = [s.member.parameter for s in roster.slots if not s.state] + roster.idle
    for title, left in (("Frozen", roster.frozen), ("Without requires_grad", waiting)):
        if left:
            lines += ["", f"{title}: {_size(left)}", *_field("names", _names(p.name for p in left))]
    detours: dict[str, list[Slot]] = defaultdict(list)
    for slot, way in ways.items():
        if way.detour:
            detours[way.detour].append(slot)
    for reason, slots in detours.items():
        lines += ["", f"Off the fast path: {_size(slots)}", *_field("reason", reason)]
        lines += _field("names", _names((slot.name for slot in slots), most=len(slots)))
    return Explanation("\n".join(lines).replace(_TIE, " "))


def bytes_moved(way: Route) -> float:
    """For each element, in one update."""
    return sum(sum(sweep.kernel.traffic) for sweep in way.plan.passes)


def _routes(roster: Roster, phase: Phase) -> dict[Slot, Route]:
    planner = roster.programs.planner(phase)
    ways = {}
    for slot in (slot for slot in roster.slots if slot.state):
        roster.conform(slot)
        gradient = None if slot.tensor.grad is None else shards.local(slot.tensor.grad)
        if gradient is not None and (gradient.is_sparse or gradient.shape != slot.local.shape):
            gradient = None
        program = roster.programs.program(slot.signature, phase)
        ways[slot] = routes.route(slot, program, gradient, planner, roster.settings.backend)
    return ways


def _summary(roster: Roster, ways: Mapping[Slot, Route]) -> Iterator[str]:
    settings, recipe = roster.settings, roster.recipe
    yield f"gradweld: {_size(list(ways))}"
    yield from _field("back end", ", ".join(sorted({way.backend for way in ways.values()})))
    state = _bytes(_state_bytes(ways) / _count(ways))
    yield from _field("update", f"{_cost(ways)} and {state} of state per parameter")
    if recipe.holder is not None and (k := recipe.transforms[recipe.holder].arguments["k"]) > 1:
        cost = _cost(_routes(roster, Phase(hold=True)))
        yield from _field("holding", f"{k - 1} of every {k} calls only accumulate: {cost}")
    if not (peers := roster.peers).alone:
        replicas = f"{peers.replicas} replicas" if peers.replicas else "replicas unknown"
        stage = f"; stage {peers.stages.rank} of {peers.stages.size}" * peers.pipelined
        yield from _field("ranks", f"a group of {peers.group.size} ({replicas}){stage}")
    options: dict[str, Any] = {
        "average": settings.average,
        "nonfinite": settings.nonfinite,
        "loss_scale": "dynamic" if settings.dynamic else settings.loss_scale,
    }
    if any(slot.tensor.dtype in codecs.NARROW for slot in ways):
        options["rounding"] = settings.rounding
    if settings.state_dtype is not None:
        options["state_dtype"] = settings.state_dtype
    if settings.update_in_backward:
        options["update_in_backward"] = True
    yield from _field("options", ", ".join(f"{k}={show(v)}" for k, v in options.items()))


def _cost(ways: Mapping[Slot, Route]) -> str:
    moved = sum(slot.tensor.numel() * bytes_moved(way) for slot, way in ways.items())
    passes = max((len(way.plan.passes) for way in ways.values()), default=0)
    return f"{passes} pass{'es' * (passes != 1)}, {_bytes(moved / _count(ways))} moved"


def _sections(
    roster: Roster, ways: Mapping[Slot, Route]
) -> Iterator[tuple[str, _Treatment, dict[int, list[Slot]]]]:
    """A group has a part for each treatment. Parts that repeat from layer to layer are joined."""
    plans = {way.plan for way in ways.values()}
    passes = {plan: tuple(map(_describe, plan.passes)) for plan in plans}
    parts: dict[int, dict[_Treatment, list[Slot]]] = defaultdict(lambda: defaultdict(list))
    for slot, way in ways.items():
        treatment = _Treatment(
            slot.member.chain, slot.tensor.dtype, passes[way.plan], _state(roster, slot)
        )
        parts[slot.group][treatment].append(slot)

    sections: dict[tuple[str, _Treatment, frozenset[object]], dict[int, list[Slot]]] = {}
    for group, members in parts.items():
        for number, (treatment, slots) in enumerate(members.items(), start=1):
            part = f", part {number} of {len(members)}" * (len(members) > 1)
            stems = frozenset[object](stem(slot.name) for slot in slots)
            alike = (key for key in sections if key[:2] == (part, treatment) and key[2] & stems)
            sections.setdefault(next(alike, (part, treatment, stems)), {})[group] = slots
    for (part, treatment, _), groups in sections.items():
        yield f"Group{'s' * (len(groups) > 1)} {spans(groups)}{part}", treatment, groups


def _recipe(roster: Roster, chain: Sequence[int], groups: dict[int, list[Slot]]) -> Iterator[str]:
    values = {group: _rule_values(roster, group) for group in groups}
    first = next(iter(groups))
    varying = [key for key in values[first] if len({each[key] for each in values.values()}) > 1]
    for i, position in enumerate(chain):
        transform = roster.recipe.transforms[position]
        known = transform.definition.arguments
        texts = {key: show(value) for key, value in transform.arguments.items()}
        if position == roster.groups[first][0].position:
            texts = values[first] | dict.fromkeys(varying, f"<by{_TIE}group>")
        shown = ", ".join(
            f"{key}={text}"
            for key, text in texts.items()
            if key in ("lr", "weight_decay") or text != show(known[key].default)
        )
        yield from _field("" if i else "recipe", f"{transform.definition.__name__}({shown})")
    if len(groups) > 1:
        everyone = [slot.name for slots in groups.values() for slot in slots]
        rows = {g: ", ".join(f"{key}={values[g][key]}" for key in varying) for g in groups}
        width = min(max(map(len, rows.values())), _WIDTH // 2)
        for group, slots in groups.items():
            names = _among([slot.name for slot in slots], everyone)
            row = f"{rows[group]:<{width}}  on {names}" if varying else names
            yield from _field(f"group {group}", row)


def _rule_values(roster: Roster, group: int) -> dict[str, str]:
    values, now = roster.groups[group][0], roster.param_groups[group]
    return {
        key: show(value if key in values.scheduled else now.get(key, value))
        for key, value in values.declared.items()
    }


def _among(names: list[str], everyone: list[str]) -> str:
    """Tells `names` from the rest of a section's: by their prefix, if that is enough."""
    prefix = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names])) + "."  # noqa: RUF071
    if len(names) > 1 and sum(name.startswith(prefix) for name in everyone) == len(names):
        return f"those in {prefix[:-1]}"
    return _names(names)


def _describe(sweep: Pass) -> str:
    kernel = sweep.kernel

    def names(numbers: Iterable[int]) -> str:
        streams = (sweep.streams[number] for number in numbers if number not in kernel.blocked)
        return ", ".join(
            s.removeprefix("the ") if isinstance(s, str) else s.attr.function.__name__.strip("_")
            for s in streams
        )

    parts = [f"reads {names(i.attr for i in kernel.code if i.op == 'load')}"]
    words = {"sumsq": "norm", "sum": "sum", "max": "maximum"}
    reductions = Counter(
        f"{words[op]}{' by unit' * bool(kept)}" for op, _, kept in kernel.reductions
    )
    if reductions:
        parts.append(
            "takes " + ", ".join(f"{w}{_TIE}x{n}" if n > 1 else w for w, n in reductions.items())
        )
    if kernel.stores:
        parts.append(f"writes {names(stream for stream, _ in kernel.stores)}")
    return f"{'; '.join(parts)}: {_bytes(sum(kernel.traffic))}"


def _state(roster: Roster, slot: Slot) -> str:
    # Small tensors keep bf16 under state_dtype=torch.int8, so the option alone does not tell.
    typed = roster.settings.state_dtype is not None
    keys = [
        key + f"{_TIE}({_dtype(value.dtype)})" * typed
        for key, value in slot.state.items()
        if isinstance(value, torch.Tensor)
        and not (key in roster.store.counters or codecs.is_blocked(key))
    ]
    return ", ".join(keys) or "none"


def _state_bytes(slots: Iterable[Slot]) -> int:
    tensors = (v for slot in slots for v in slot.state.values() if isinstance(v, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.ndim)


def _count(slots: Iterable[Slot]) -> int:
    return max(sum(slot.tensor.numel() for slot in slots), 1)


def _size(items: Sequence[Slot | Parameter]) -> str:
    count = sum(item.tensor.numel() for item in items)
    tensors = f"{len(items):,} tensor{'s' * (len(items) != 1)}"
    return f"{tensors}, {count:,} parameter{'s' * (count != 1)}"


def _bytes(number: float) -> str:
    return f"{number:.3g}{_TIE}bytes"


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _names(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    patterns = folded(names)
    rest = sum(list(patterns.values())[most:])
    # A pattern that no line can hold must break between its numbers, and not inside one.
    shown = (p.replace(",", ", ") if len(p) >= _WIDTH - _HANG else p for p in list(patterns)[:most])
    return ", ".join(shown) + f", and {rest:,} more" * bool(rest)


def _field(label: str, text: str) -> list[str]:
    return _wrap(text, f"  {label:<9} ")


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=" " * _HANG, break_on_hyphens=False
    )
