"""The plan of an optimizer, in words."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradweld.compiler.plan import codecs
from gradweld.compiler.plan.kernel import Pass
from gradweld.compiler.trace.frame import Variant
from gradweld.engine.text.names import folded, spans, stem
from gradweld.engine.text.tables import wrapped
from gradweld.interop.tensors import dtensor, layout
from gradweld.params.checkpoint.format import is_buffer_key
from gradweld.params.param import GradientFormat, TrainedParam
from gradweld.params.state import StateStore
from gradweld.params.table import ParamTable
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.transform import show
from gradweld.runtime.program.routes import Route, Router

_MADE_DENSE = (
    "its sparse gradient is made dense, because its recipe changes or reads the other rows too. "
    "gw.lazy() keeps a rule's momentum and decay away from them"
)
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


def explain(store: StateStore) -> Explanation:
    routes = _routes(store, Variant())
    lines = list(_summary(store, routes))
    said: dict[tuple[object, ...], str] = {}
    for title, treatment, groups in _sections(store, routes):
        params = [param for members in groups.values() for param in members]
        lines += ["", *_wrap(f"{title}: {_size(params)}, {_dtype(treatment.dtype)}")]
        lines += _field("names", _names(param.name for param in params))
        lines += _recipe(store.table, treatment.chain, groups)
        state = f"{treatment.state}: {_bytes(_state_bytes(params) / _count(params))}"
        if (first := said.setdefault((treatment.passes, state), title)) != title:
            lines += _field("passes", f"as in {first.lower()}, with the same state")
            continue
        for number, text in enumerate(treatment.passes, start=1):
            lines += _field(f"pass {number}", text)
        lines += _field("state", state)

    waiting = [p.source for p in store.table.params if not p.state] + store.table.idle
    for title, left in (("Frozen", store.table.frozen), ("Without requires_grad", waiting)):
        if left:
            lines += ["", f"{title}: {_size(left)}", *_field("names", _names(p.name for p in left))]
    detours: dict[str, list[TrainedParam]] = defaultdict(list)
    for param, route in routes.items():
        if route.detour:
            detours[route.detour].append(param)
        if param.had_sparse_gradient and param.rows is None:
            detours[_MADE_DENSE].append(param)
    if on_rows := [param for param in routes if param.rows is not None]:
        lines += ["", f"Sparse: {_size(on_rows)}, of which a step touches only the listed rows"]
        lines += _field("names", _names(param.name for param in on_rows))
    for reason, params in detours.items():
        lines += ["", f"Off the fast path: {_size(params)}", *_field("reason", reason)]
        lines += _field("names", _names((param.name for param in params), most=len(params)))
    return Explanation("\n".join(lines).replace(_TIE, " "))


def bytes_moved(route: Route) -> float:
    """For each element, in one update."""
    return sum(sum(sweep.kernel.traffic) for sweep in route.plan.passes)


def _routes(store: StateStore, variant: Variant) -> dict[TrainedParam, Route]:
    router = Router(store.traces.of(variant), store.table.settings.backend)
    params = [param for param in store.table.params if param.state]
    store.require(params)
    return {param: router.routes(param, _gradient_format(param))[0] for param in params}


def _gradient_format(param: TrainedParam) -> GradientFormat | None:
    """That of the gradient in `.grad`, if a kernel could read it as it is."""
    gradient, weight = dtensor.local(param.tensor.grad), param.format
    assert weight is not None
    if gradient is None or gradient.is_sparse or gradient.shape != weight.placement.sizes:
        return None
    return GradientFormat(gradient.dtype, layout.lies_as(gradient, weight.strides))


def _summary(store: StateStore, routes: Mapping[TrainedParam, Route]) -> Iterator[str]:
    settings, recipe = store.table.settings, store.table.recipe
    yield f"gradweld: {_size(list(routes))}"
    yield from _field("back end", ", ".join(sorted({route.backend for route in routes.values()})))
    state = _bytes(_state_bytes(routes) / _count(routes))
    yield from _field("update", f"{_cost(routes)} and {state} of state per parameter")
    if (k := recipe.calls_per_update) > 1:
        cost = _cost(_routes(store, Variant(hold=True)))
        yield from _field("holding", f"{k - 1} of every {k} calls only accumulate: {cost}")
    if not (topology := store.team.topology).alone:
        replicas = f"{topology.replicas} replicas" if topology.replicas else "replicas unknown"
        stage = f"; stage {topology.stages.rank} of {topology.stages.size}" * topology.pipelined
        yield from _field("ranks", f"a group of {topology.group.size} ({replicas}){stage}")
    options: dict[str, Any] = {
        "average": settings.average,
        "nonfinite": settings.nonfinite,
        "loss_scale": "dynamic" if settings.dynamic else settings.loss_scale,
    }
    if any(param.tensor.dtype in codecs.NARROW for param in routes):
        options["rounding"] = settings.rounding
    if settings.state_dtype is not None:
        options["state_dtype"] = settings.state_dtype
    if settings.shard_state:
        options["shard_state"] = True
    if settings.update_in_backward:
        options["update_in_backward"] = settings.update_in_backward
    yield from _field("options", ", ".join(f"{k}={show(v)}" for k, v in options.items()))


def _cost(routes: Mapping[TrainedParam, Route]) -> str:
    moved = sum(param.tensor.numel() * bytes_moved(route) for param, route in routes.items())
    passes = max((len(route.plan.passes) for route in routes.values()), default=0)
    return f"{passes} pass{'es' * (passes != 1)}, {_bytes(moved / _count(routes))} moved"


def _sections(
    store: StateStore, routes: Mapping[TrainedParam, Route]
) -> Iterator[tuple[str, _Treatment, dict[int, list[TrainedParam]]]]:
    """A group has a part for each treatment. Parts that repeat from layer to layer are joined."""
    plans = {route.plan for route in routes.values()}
    passes = {plan: tuple(map(_describe, plan.passes)) for plan in plans}
    parts: dict[int, dict[_Treatment, list[TrainedParam]]] = defaultdict(lambda: defaultdict(list))
    for param, route in routes.items():
        treatment = _Treatment(
            param.chain, param.tensor.dtype, passes[route.plan], _state(store, param)
        )
        parts[param.group][treatment].append(param)

    sections: dict[tuple[str, _Treatment, frozenset[object]], dict[int, list[TrainedParam]]] = {}
    for group, members in parts.items():
        for number, (treatment, params) in enumerate(members.items(), start=1):
            part = f", part {number} of {len(members)}" * (len(members) > 1)
            stems = frozenset[object](stem(param.name) for param in params)
            alike = (key for key in sections if key[:2] == (part, treatment) and key[2] & stems)
            sections.setdefault(next(alike, (part, treatment, stems)), {})[group] = params
    for (part, treatment, _), groups in sections.items():
        yield f"Group{'s' * (len(groups) > 1)} {spans(groups)}{part}", treatment, groups


def _recipe(
    table: ParamTable, chain: Sequence[int], groups: dict[int, list[TrainedParam]]
) -> Iterator[str]:
    values = {group: _rule_values(table, group) for group in groups}
    first = next(iter(groups))
    varying = [key for key in values[first] if len({each[key] for each in values.values()}) > 1]
    for i, position in enumerate(chain):
        transform = table.recipe.transforms[position]
        known = transform.definition.arguments
        texts = {key: show(value) for key, value in transform.arguments.items()}
        if position == table.groups[first].position:
            texts = values[first] | dict.fromkeys(varying, f"<by{_TIE}group>")
        shown = ", ".join(
            f"{key}={text}"
            for key, text in texts.items()
            if key in ("lr", "weight_decay") or text != show(known[key].default)
        )
        yield from _field("" if i else "recipe", f"{transform.definition.__name__}({shown})")
    if len(groups) > 1:
        everyone = [param.name for params in groups.values() for param in params]
        rows = {g: ", ".join(f"{key}={values[g][key]}" for key in varying) for g in groups}
        width = min(max(map(len, rows.values())), _WIDTH // 2)
        for group, params in groups.items():
            names = _among([param.name for param in params], everyone)
            row = f"{rows[group]:<{width}}  on {names}" if varying else names
            yield from _field(f"group {group}", row)


def _rule_values(table: ParamTable, group: int) -> dict[str, str]:
    values, now = table.groups[group], table.param_groups[group]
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
            s.removeprefix("the ") if isinstance(s, str) else s.args[0].attr.name for s in streams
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


def _state(store: StateStore, param: TrainedParam) -> str:
    # Small tensors keep bf16 under state_dtype=torch.int8, so the option alone does not tell.
    typed = store.table.settings.state_dtype is not None
    keys = [
        key + f"{_TIE}({_dtype(value.dtype)})" * typed
        for key, value in param.state.items()
        if isinstance(value, torch.Tensor)
        and not (key in store.allocator.rows or codecs.is_blocked(key) or is_buffer_key(key))
    ]
    keys += store.table.groups[param.group].definition.opaque_state
    return ", ".join(keys) or "none"


def _state_bytes(params: Iterable[TrainedParam]) -> int:
    return sum(_held_bytes(param.state) for param in params)


def _held_bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() if value.ndim else 0
    if isinstance(value, dict | tuple | list):
        return sum(map(_held_bytes, value.values() if isinstance(value, dict) else value))
    return 0


def _count(params: Iterable[TrainedParam]) -> int:
    return max(sum(param.tensor.numel() for param in params), 1)


def _size(items: Sequence[TrainedParam | Parameter]) -> str:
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
    return wrapped(text, _WIDTH, indent, _HANG)
