"""The plan of an optimizer, in words."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from gradweld.launch import routes
from gradweld.launch.routes import Route
from gradweld.plan.kernel import Pass
from gradweld.ranks import shards
from gradweld.recipe.transform import show, show_call
from gradweld.step.engine import Engine
from gradweld.step.roster import Roster
from gradweld.step.state import Slot
from gradweld.trace.frame import Phase

_WIDTH = 80
_MOST_NAMES = 24
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+(?![A-Za-z\d])|(?<=[A-Za-z_])\d+$")


class Explanation(str):
    """Text that a prompt or a notebook shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def explain(engine: Engine) -> Explanation:
    engine.inputs(advance=False)
    roster = engine.roster
    planner = roster.programs.planner(Phase())
    ways = {}
    for slot in (slot for slot in roster.slots if slot.state):
        roster.conform(slot)
        gradient = None if slot.tensor.grad is None else shards.local(slot.tensor.grad)
        if gradient is not None and (gradient.is_sparse or gradient.shape != slot.local.shape):
            gradient = None
        program = roster.programs.program(slot.signature, Phase())
        ways[slot] = routes.route(slot, program, gradient, planner, roster.settings.backend)

    sections: dict[tuple[object, ...], list[Slot]] = defaultdict(list)
    for slot, way in ways.items():
        sections[slot.group, slot.member.chain, slot.tensor.dtype, way.plan].append(slot)
    lines = list(_summary(roster, ways))
    for slots in sections.values():
        lines += ["", *_section(roster, slots, ways[slots[0]])]

    waiting = [s.member.parameter for s in roster.slots if not s.state] + roster.idle
    for title, left in (("Frozen", roster.frozen), ("Without requires_grad", waiting)):
        if left:
            lines += ["", f"{title}: {_size([p.tensor for p in left])}"]
            lines += _field("names", _names(p.name for p in left))
    detours: dict[str, list[str]] = defaultdict(list)
    for slot, way in ways.items():
        if way.detour:
            detours[way.detour].append(slot.name)
    for reason, names in detours.items():
        lines += ["", *textwrap.wrap(f"Off the fast path: {reason}", _WIDTH)]
        lines += _field("names", _names(names, most=len(names)))
    return Explanation("\n".join(lines))


def _summary(roster: Roster, ways: dict[Slot, Route]) -> Iterator[str]:
    settings = roster.settings
    total = max(sum(slot.tensor.numel() for slot in ways), 1)
    moved = sum(slot.tensor.numel() * bytes_moved(way) for slot, way in ways.items())
    passes = max((len(way.plan.passes) for way in ways.values()), default=0)
    yield f"gradweld: {_size([slot.tensor for slot in ways])}"
    yield from _field("back end", ", ".join(sorted({way.backend for way in ways.values()})))
    yield from _field(
        "update",
        f"{passes} pass{'es' * (passes != 1)}, {moved / total:.3g} bytes moved and "
        f"{_state_bytes(ways) / total:.3g} bytes of state per parameter",
    )
    if not (peers := roster.peers).alone:
        replicas = f"{peers.replicas} replicas" if peers.replicas else "replicas unknown"
        stage = f"; stage {peers.stages.rank} of {peers.stages.size}" * peers.pipelined
        yield from _field("ranks", f"a group of {peers.group.size} ({replicas}){stage}")
    scale = "dynamic" if settings.dynamic else settings.loss_scale
    options = {"average": settings.average, "nonfinite": settings.nonfinite, "loss_scale": scale}
    yield from _field("options", ", ".join(f"{k}={show(v)}" for k, v in options.items()))


def _section(roster: Roster, slots: list[Slot], way: Route) -> Iterator[str]:
    first = slots[0]
    values, group = roster.groups[first.group][0], roster.param_groups[first.group]
    dtype = str(first.tensor.dtype).removeprefix("torch.")
    yield f"Group {first.group}: {_size([slot.tensor for slot in slots])}, {dtype}"
    yield from _field("names", _names(slot.name for slot in slots))
    for i, position in enumerate(first.member.chain):
        transform = roster.recipe.transforms[position]
        known, arguments = transform.definition.arguments, dict(transform.arguments)
        if position == values.position:
            arguments = {
                k: v if k in values.scheduled else group.get(k, v)
                for k, v in values.declared.items()
            }
        shown = {
            key: value
            for key, value in arguments.items()
            if key in ("lr", "weight_decay") or show(value) != show(known[key].default)
        }
        yield from _field("" if i else "recipe", show_call(transform.definition.__name__, shown))
    for number, sweep in enumerate(way.plan.passes, start=1):
        yield from _field(f"pass {number}", _describe(sweep))
    count = max(sum(slot.tensor.numel() for slot in slots), 1)
    keys = [
        key for key, value in first.state.items() if getattr(value, "ndim", 0) == first.tensor.ndim
    ]
    yield from _field(
        "state", f"{', '.join(keys) or 'none'}: {_state_bytes(slots) / count:.3g} bytes"
    )


def bytes_moved(way: Route) -> float:
    """For each element, in one update."""
    return sum(sum(sweep.kernel.traffic) for sweep in way.plan.passes)


def _describe(sweep: Pass) -> str:
    kernel = sweep.kernel

    def names(numbers: Iterable[int]) -> str:
        streams = (sweep.streams[number] for number in numbers)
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
            "takes " + ", ".join(f"{w} x{n}" if n > 1 else w for w, n in reductions.items())
        )
    if kernel.stores:
        parts.append(f"writes {names(stream for stream, _ in kernel.stores)}")
    return f"{'; '.join(parts)}: {sum(kernel.traffic):.3g} bytes"


def _state_bytes(slots: Iterable[Slot]) -> int:
    tensors = (v for slot in slots for v in slot.state.values() if isinstance(v, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.ndim)


def _size(tensors: Sequence[torch.Tensor]) -> str:
    count = sum(tensor.numel() for tensor in tensors)
    return f"{len(tensors):,} tensor{'s' * (len(tensors) != 1)}, {count:,} parameters"


def _field(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {label:<10}",
        subsequent_indent=" " * 14,
        break_on_hyphens=False,
    )


def _names(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    """Folds names that differ only in their numbers, as in blocks.{0-11}.weight."""
    families: dict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for name in names:
        families[tuple(_NUMBER.split(name))].append([int(n) for n in _NUMBER.findall(name)])
    folded = []
    for pieces, members in families.items():
        spans = [_spans(sorted(set(column))) for column in zip(*members, strict=True)]
        folded.append("".join(a + b for a, b in zip(pieces, [*spans, ""], strict=True)))
    return ", ".join(folded[:most]) + f", and {len(folded) - most} more" * (len(folded) > most)


def _spans(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    step = numbers[1] - numbers[0]
    if step > 1 and len(numbers) > 4 and numbers == list(range(numbers[0], numbers[-1] + 1, step)):
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return "{" + ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs) + "}"
