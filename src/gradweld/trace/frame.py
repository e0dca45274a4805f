"""The record of one parameter's update while its transforms are traced."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple, NoReturn

import torch

from gradweld.errors import RecipeError
from gradweld.ir import node as ir
from gradweld.ir.node import ELEMENT, SCALAR, Kind, Node
from gradweld.ir.program import (
    CALL_WEIGHT,
    GRADIENT,
    HAS_GRADIENT,
    PARTNER,
    SCALE,
    WEIGHT,
    Call,
    Program,
    State,
)
from gradweld.trace.value import Number, Storage, Value, lies_in, real, truth

STEP = State("step", SCALAR)


class Variant(NamedTuple):
    """What kind of call a program is for."""

    # A gradient arrived in this call. Without one, only what `accumulate` holds is applied.
    fresh: bool = True
    # `accumulate` keeps the gradient for later.
    hold: bool = False
    # The positions in the recipe of the periodic transforms whose turn it is.
    due: frozenset[int] = frozenset()


class Trait(Enum):
    """What a transform may know of a parameter beside its number of dimensions."""

    PARTNERED = "partnered"
    CONVOLUTION = "convolution"


class Frame:
    """`g` and `p` are the gradient and the weight as the transforms so far have left them."""

    def __init__(self, ndim: int, variant: Variant, traits: frozenset[Trait]) -> None:
        self.traits = traits
        self.ndim = ndim
        self.variant = variant
        self.before = self.p = Value(ir.load(WEIGHT))
        self.g = Value(ir.load(GRADIENT)) * Value(SCALE)
        # Another parameter's weight, read after that one's update.
        self.partner = Value(ir.load(PARTNER)) if Trait.PARTNERED in traits else None
        self.active = Value(HAS_GRADIENT) == int(variant.fresh)
        self.gate = Value(CALL_WEIGHT) > 0
        self.states: dict[State, Value] = {}
        self.outputs: dict[Hashable, Node] = {}
        # Lets a transform pass a value from its `prepare` to its later hooks.
        self.notes: dict[Hashable, Value] = {}
        self.step = self.read(STEP) + 1
        self._position = 0
        self._totals: dict[tuple[int, str], int] = {}

    # A transform may return one number, or one for each unit. The next still sees a whole tensor.

    @property
    def g(self) -> Value:
        return self._g

    @g.setter
    def g(self, value: Value) -> None:
        self._g = Value(ir.spread(value.node))

    @property
    def p(self) -> Value:
        return self._p

    @p.setter
    def p(self, value: Value) -> None:
        self._p = Value(ir.spread(value.node))

    def operands(self) -> tuple[Value, Value]:
        """`g` and `p` for a function that may change the first in place, but not the second."""
        return Value(self.g.node), Value(self.p.node, Storage(_refuse_changed_weight))

    def read(self, state: State) -> Value:
        value = self.states.setdefault(state, Value(state.node))
        return Value(ir.spread(value.node)) if state.extent is ELEMENT else value

    def write(self, state: State, value: Number) -> None:
        self.states[state] = Value(truth(value) if state.storage == "mask" else real(value))

    def size(self, *dims: int) -> Value:
        """The product of the whole tensor's sizes along `dims`."""
        return Value(ir.given("size", dims))

    @property
    def due(self) -> bool:
        """Whether it is the turn of the transform that is being traced."""
        return self._position in self.variant.due

    def sum_along(self, x: Value, dim: int) -> Value:
        return Value(ir.reduce("sum", real(x), tuple(d for d in range(self.ndim) if d != dim)))

    def call(
        self,
        function: Callable[..., torch.Tensor],
        arguments: Sequence[Number],
        options: tuple[Hashable, ...],
        dtype: torch.dtype,
    ) -> Value:
        """`function(*arguments, *options)`, run in torch on whole tensors and plain floats."""
        nodes = tuple(a.node if isinstance(a, Value) else real(a) for a in arguments)
        kind: Kind = "bool" if dtype is torch.bool else "real"
        return Value(ir.make("call", nodes, Call(function, options, dtype), kind, ELEMENT))

    def output(self, name: str, value: Value) -> None:
        """Makes `value` available to the current transform's `deliver`."""
        self.outputs[self._position, name] = value.node

    def total_key(self, op: str) -> Hashable:
        """Numbers a transform's global reductions alike in every program that it is part of."""
        key = (self._position, op)
        self._totals[key] = self._totals.get(key, 0) + 1
        return (*key, self._totals[key])

    @contextmanager
    def tracing(self, position: int) -> Iterator[None]:
        self._position = position
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def program(self) -> Program:
        changed = [(s, value.node) for s, value in self.states.items() if value.node is not s.node]
        stores = [(s.key, node) for s, node in changed if s.extent is ELEMENT]
        if self.p.node is not self.before.node:
            stores.insert(0, (WEIGHT, self.p.node))
        return Program(
            states=tuple(self.states),
            stores=tuple(stores),
            small_stores=tuple((s.key, node) for s, node in changed if s.extent is not ELEMENT),
            outputs=tuple(self.outputs.items()),
            active=self.active.node,
            gate=self.gate.node,
        )


def _refuse_changed_weight(_: Value) -> NoReturn:
    raise RecipeError(
        "it changes the weight in place, which only a constraint can. Add the change to a rule's "
        "result instead, or write x = p * y for a value of your own"
    )


_current: ContextVar[Frame] = ContextVar("frame")


def current() -> Frame:
    try:
        return _current.get()
    except LookupError:
        raise RecipeError("gw.ops reductions work only inside a transform") from None


class _StateAccess:
    """How one traced function reads and changes one state.

    `m = s.m; m += g` changes the state, as in torch. In a function that also assigns the state,
    `m` may as well be meant as a copy, so that is refused wherever the two meanings differ.
    """

    def __init__(self, frame: Frame, name: str, state: State) -> None:
        self._frame, self._name, self._state = frame, name, state
        self._storage = Storage(self._change)
        self._assigned = False
        # It was changed in place after the last assignment, and then also read from `s`.
        self._changed = self._read_changed = False

    def read(self) -> Value:
        self._read_changed = self._changed
        return Value(self._frame.read(self._state).node, self._storage)

    def assign(self, value: Number) -> None:
        if not lies_in(value, self._storage):
            if self._read_changed:
                self._refuse()
            # What was read before is no longer the state.
            self._storage.on_change = None
            self._storage = Storage(self._change)
        self._frame.write(self._state, value)
        self._assigned, self._changed, self._read_changed = True, False, False

    def close(self) -> None:
        self._storage.on_change = None
        if self._changed and self._assigned:
            self._refuse()

    def _change(self, value: Value) -> None:
        self._frame.write(self._state, value)
        self._changed = True

    def _refuse(self) -> NoReturn:
        raise RecipeError(
            f"s.{self._name} is both assigned and changed in place under another name. Write "
            f"s.{self._name} += y to change the state, or x = x + y to leave it as it is"
        )


class StateView:
    """The `s` of a transform: its declared state by attribute, and the update count `step`."""

    _frame: Frame
    _states: Mapping[str, _StateAccess]

    def __init__(self, frame: Frame, states: Mapping[str, State]) -> None:
        accesses = {name: _StateAccess(frame, name, state) for name, state in states.items()}
        vars(self).update(_frame=frame, _states=accesses)

    def __enter__(self) -> None:
        """Surrounds one traced function, whose use of the state is checked at its end."""

    def __exit__(self, error: object, *_: object) -> None:
        for access in self._states.values() if error is None else ():
            access.close()

    def __getattr__(self, name: str) -> Value:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._frame.step if name == "step" else self._declared(name).read()

    def __setattr__(self, name: str, value: Number) -> None:
        if name == "step":
            raise RecipeError("s.step is counted by the optimizer and cannot be assigned")
        self._declared(name).assign(value)

    def __delattr__(self, name: str) -> None:
        raise RecipeError(f"s.{name} cannot be deleted. Write s.{name} = 0 to clear it")

    def _declared(self, name: str) -> _StateAccess:
        if name not in self._states:
            raise RecipeError(f"s.{name} is not declared. Write state={[*self._states, name]}")
        return self._states[name]
