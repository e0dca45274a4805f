"""The record of one parameter's update while its transforms are traced."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple, NoReturn

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import noise
from gradweld.compiler.ir.call import View
from gradweld.compiler.ir.node import ELEMENT, SCALAR, Node
from gradweld.compiler.ir.program import (
    CALL_WEIGHT,
    GRADIENT,
    HAS_GRADIENT,
    NEW_WEIGHT,
    SCALE,
    UPDATES,
    WEIGHT,
    Program,
    Skip,
    TracedState,
    total,
)
from gradweld.compiler.trace import calls
from gradweld.compiler.trace.value import Number, Storage, Value, lies_in, real, truth
from gradweld.errors import RecipeError

STEP = TracedState("step", SCALAR)
# After a state's key, that of a counter which is 1 once the state has started as the weights.
BEGUN = "_has_begun"


class Variant(NamedTuple):
    """What kind of call a program is for."""

    # A gradient arrived in this call. Without one, only what `accumulate` holds is applied.
    fresh: bool = True
    # `accumulate` keeps the gradient for later.
    hold: bool = False
    # The positions in the recipe of the periodic transforms whose turn it is.
    due: frozenset[int] = frozenset()
    # Some parameter may sit the update out, and its averages must move all the same.
    idle: bool = False
    # With `idle`: the backward pass has applied this update to other parameters.
    applied: bool = False


class Trait(Enum):
    """What a transform may know of a parameter beside its number of dimensions."""

    # Pickles of format 1 name it.
    PARTNERED = "partnered"
    CONVOLUTION = "convolution"


class Step(NamedTuple):
    """What a rule does: the new weight is `decayed - step`."""

    step: Value
    # The step without the rate, if the rule has one apart.
    direction: Value | None
    decayed: Value
    lr: Value
    # The gradient of what the rule minimises.
    g: Value


class Frame:
    """`g` and `p` are the gradient and the weight as the transforms so far have left them."""

    def __init__(
        self, ndim: int, variant: Variant, traits: frozenset[Trait], choices: Sequence[bool] = ()
    ) -> None:
        """`choices` has the answers to the first conditions of `branch`. Any others are False."""
        self.traits = traits
        self.ndim = ndim
        self.variant = variant
        self.before = self.p = Value(ir.load(WEIGHT))
        self.g = Value(ir.load(GRADIENT)) * Value(SCALE)
        # Its place in its tuple, if its rule takes several parameters.
        self.role: int | None = None
        self.together: list[Node] = []
        # The chain has an update, and the rule's step as the updates so far have left it.
        self.has_updates = False
        self.taken: Step | None = None
        self.skips: list[Skip] = []
        # The state that starts as the weights, in the update in which it does.
        self.starting: dict[TracedState, Value] = {}
        self.active = Value(HAS_GRADIENT) == int(variant.fresh)
        self.gate = Value(CALL_WEIGHT) > 0
        self.states: dict[TracedState, Value] = {}
        self.outputs: dict[Hashable, Node] = {}
        # Lets a transform pass a value from its `prepare` to its later hooks.
        self.notes: dict[Hashable, Value] = {}
        self.step = self.read(STEP) + 1
        # The matrices of the transform that is being traced, and whether its reductions and
        # sizes must follow them.
        self.view, self.per_matrix = View(), False
        # The positions of the transforms that have worked on matrices.
        self.on_matrices: set[int] = set()
        self.branches: dict[Node, bool] = {}
        # How many global reductions each transform has made, by its position and their op.
        self.totals: dict[tuple[int, str], int] = {}
        self._choices = choices
        self.position = 0
        self._lanes = 0
        self._any_active: dict[TracedState, Value] = {}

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
        return Value(self.g.node), self.unchangeable(self.p)

    @staticmethod
    def unchangeable(weight: Value) -> Value:
        return Value(weight.node, Storage(_refuse_changed_weight))

    def read(self, state: TracedState) -> Value:
        value = self.states.setdefault(state, _unchanged(state))
        return Value(ir.spread(value.node)) if state.extent is ELEMENT else value

    def start_from_weights(self, states: Sequence[TracedState], begun: TracedState) -> None:
        """A branch, so that later updates need not touch state which they do not use."""
        if self.branch((self.read(begun) == 0).node):
            for state in states:
                self.states[state] = self.starting[state] = Value(self.before.node)
            self.write(begun, 1)

    def write(self, state: TracedState, value: Number) -> None:
        node = truth(value) if state.storage == "mask" else real(value)
        if state.extent == SCALAR and node.extent != SCALAR:
            raise RecipeError(
                f"{state.key} is one number for the parameter, and the value is not. Reduce it, or "
                "keep a number for each matrix with gw.State((1, 1))"
            )
        if state.reduced is not None and state.extent is not None:
            if node.extent is None or not {*node.extent} <= {*state.extent}:
                raise RecipeError(
                    f"{state.key} has one number along dimension {state.reduced}, and the value "
                    f'has more. Reduce it with over="axis", dim={state.reduced}. In a transform '
                    "with calls, declare a shape such as lambda m, n: (m, 1)"
                )
        if state.shaped is not None and node.extent == SCALAR:
            node = calls.stored(Value(node), state)
        if state.shared:
            self._check_shared(state, node)
            count = total((self.position, state.key), "sum", ir.const(1.0))
            self._any_active[state] = Value(count) > 0
        self.states[state] = Value(node)

    def branch(self, condition: Node) -> bool:
        """The answer in this trace. Each answer gives a program, of which a step runs one."""
        if condition not in self.branches:
            if not all(map(_is_known_early, ir.walk([condition]))):
                raise RecipeError(
                    "s.when and s.due take a condition on s.step and the transform's arguments. "
                    "For one on values write gw.ops.where, and decide on sizes inside a call"
                )
            asked = len(self.branches)
            self.branches[condition] = asked < len(self._choices) and self._choices[asked]
        return self.branches[condition]

    def matrices(self) -> View:
        """The view for a call. From here on, the transform counts as one on matrices."""
        self.on_matrices.add(self.position)
        return self.view

    def new_lane(self) -> int:
        """A lane of noise that nothing else in this program draws from."""
        self._lanes += 1
        return noise.DRAWN + self._lanes

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """What is traced inside changes no state, and is numbered as its repetition will be."""
        before = dict(self.states), dict(self.totals), self._lanes, list(self.together)
        yield
        self.states, self.totals, self._lanes, self.together = before

    def size(self, *dims: int) -> Value:
        """The product of the whole tensor's sizes along `dims`."""
        return Value(ir.given("size", dims))

    @property
    def due(self) -> bool:
        """Whether it is the turn of the transform that is being traced."""
        return self.position in self.variant.due

    def output(self, name: str, value: Value) -> None:
        """Makes `value` available to the current transform's `deliver`."""
        self.outputs[self.position, name] = value.node

    def total_key(self, op: str) -> Hashable:
        """Numbers a transform's global reductions alike in every program that it is part of."""
        key = (self.position, op)
        self.totals[key] = self.totals.get(key, 0) + 1
        return (*key, self.totals[key])

    @contextmanager
    def tracing(self, position: int, view: View, per_matrix: bool) -> Iterator[None]:
        self.position, self.view, self.per_matrix = position, view, per_matrix
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def program(self) -> Program:
        changed = {s: v for s, v in self.states.items() if v.node is not _unchanged(s).node}
        stores = [(s.key, value.node) for s, value in changed.items() if s.extent is ELEMENT]
        if self.p.node is not self.before.node:
            stores.insert(0, (WEIGHT, self.p.node))
        small, shaped, shared, active = [], [], [], self.active
        for state, value in changed.items():
            if state.shaped is not None:
                shaped.append((state, calls.stored(value, state)))
            elif state.shared:
                node = ir.apply("where", self._any_active[state].node, value.node, state.node)
                shared.append((state.key, node))
            elif state.extent is not ELEMENT:
                small.append((state.key, value.node))
        for condition, holds in self.branches.items():
            active = active & (Value(condition) if holds else ~Value(condition))
        program = Program(
            states=tuple(self.states),
            stores=tuple(stores),
            small_stores=tuple(small),
            outputs=tuple(self.outputs.items()),
            active=active.node,
            gate=self.gate.node,
            shaped_stores=tuple(shaped),
            shared_stores=tuple(shared),
            totals=tuple(self.totals.items()),
            skips=tuple(self.skips),
            together=tuple(self.together),
        )
        if NEW_WEIGHT not in ir.walk(self.together):
            return program
        if NEW_WEIGHT in ir.walk([self.p.node]):
            raise RecipeError("a member's update cannot depend on its own new weight")
        return program.rewritten(lambda node: self.p.node if node is NEW_WEIGHT else node)

    def _check_shared(self, state: TracedState, node: Node) -> None:
        alike = {UPDATES, *(each.node for each in self.states if each.shared)}
        for leaf in ir.walk([node], lambda n: n.op != "total"):
            is_own = leaf.op == "input" and leaf not in alike and leaf.attr[0] != "argument"
            if is_own or leaf.extent != SCALAR:
                raise RecipeError(
                    f"{state.key} is shared, but its new value differs between parameters. Compute "
                    'it from arguments, shared state and reductions with over="global"'
                )


def _unchanged(state: TracedState) -> Value:
    return Value(state.node) if state.shaped is None else calls.read(state)


def _is_known_early(node: Node) -> bool:
    """Whether the host has it before a step reads any tensor."""
    if node.op == "input":
        is_begun = node.attr[0] == "state" and node.attr[1].endswith(BEGUN)
        return node is STEP.node or is_begun or node.attr[0] == "argument"
    return node.extent == SCALAR and node.op != "total"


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
        raise RecipeError(
            "gw.ops reductions work only inside a transform, and so do its calls"
        ) from None


class _StateAccess:
    """How one traced function reads and changes one state.

    `m = s.m; m += g` changes the state, as in torch. In a function that also assigns the state,
    `m` may as well be meant as a copy, so that is refused wherever the two meanings differ.
    """

    def __init__(self, frame: Frame, name: str, state: TracedState) -> None:
        self._frame, self._name, self.state = frame, name, state
        self._storage = Storage(self._change)
        self._assigned = False
        # It was changed in place after the last assignment, and then also read from `s`.
        self._changed = self._read_changed = False

    def read(self) -> Value:
        self._read_changed = self._changed
        return Value(self._frame.read(self.state).node, self._storage)

    def assign(self, value: Number) -> None:
        if not lies_in(value, self._storage):
            if self._read_changed:
                self._refuse()
            # What was read before is no longer the state.
            self._storage.on_change = None
            self._storage = Storage(self._change)
        self._frame.write(self.state, value)
        self._assigned, self._changed, self._read_changed = True, False, False

    def close(self) -> None:
        self._storage.on_change = None
        if self._changed and self._assigned:
            self._refuse()

    def _change(self, value: Value) -> None:
        self._frame.write(self.state, value)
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

    def __init__(self, frame: Frame, states: Mapping[str, TracedState]) -> None:
        accesses = {name: _StateAccess(frame, name, state) for name, state in states.items()}
        vars(self).update(_frame=frame, _states=accesses)

    def __enter__(self) -> StateView:
        """Surrounds one traced function, whose use of the state is checked at its end."""
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            for access in self._states.values():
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

    def when(self, condition: Number) -> bool:
        """Lets an `if` depend on `s.step` and the arguments. Only one branch runs in a step."""
        return (
            self._frame.branch(truth(condition))
            if isinstance(condition, Value)
            else bool(condition)
        )

    def due(self, every: Number, start: Number = 1) -> bool:
        """True on the parameter's update number `start`, and on every `every`-th after it."""
        since = self._frame.step - start
        return self.when((since >= 0) & (since % every == 0))

    def _fresh(self) -> StateView:
        """Another view, for a second trace of the same function."""
        return StateView(self._frame, {name: each.state for name, each in self._states.items()})

    def _renamed(self, names: Mapping[str, str]) -> StateView:
        """A view for an inner rule. `names` maps its names for its state to those in this one."""
        return StateView(self._frame, {own: self._states[key].state for own, key in names.items()})

    def _declared(self, name: str) -> _StateAccess:
        if name not in self._states:
            raise RecipeError(f"s.{name} is not declared. Write state={[*self._states, name]}")
        return self._states[name]
