"""Transforms that decide, from global reductions and their own state, to leave a step out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import program
from gradweld.compiler.ir.call import View
from gradweld.compiler.ir.program import UPDATES, TracedState
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.compiler.trace.value import Value, real, truth
from gradweld.errors import RecipeError
from gradweld.recipe.state import bound
from gradweld.recipe.transform import Arguments, Definition, Stage


class Skip(Definition):
    stage = Stage.GRADIENT
    leading = ("g", "p", "s")
    skips = True

    def states(self, ndim: int) -> Sequence[TracedState]:
        return ()

    def run_state(self, arguments: Arguments) -> dict[str, tuple[int | None, float]]:
        found: dict[str, tuple[int | None, float]] = {}
        for state in self.state:
            shaped = bound(state, View(), arguments).shaped
            shape = shaped and shaped.function(**dict(shaped.options))
            if state.from_weights or not (state.extent == ir.SCALAR or (shape and len(shape) == 1)):
                raise RecipeError(
                    f"{self.__name__}: a skip's state is one number, gw.State(()), or a list of "
                    f"them, such as gw.State((8,)). {state.key} is neither"
                )
            found[state.key] = shape[0] if shape else None, float(state.start)
        return found

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        state = _RunState(frame.position, self.run_state(arguments))
        fires = self.function(*frame.operands(), state, **arguments)
        if not isinstance(fires, Value):
            raise RecipeError(f"it must return a condition; got {type(fires).__name__}")
        skip = program.Skip(frame.position, truth(fires), tuple(state._stores()))
        for node in ir.walk(skip.roots, lambda node: node.op != "total"):
            is_input = node.op == "input" and node is not UPDATES
            if node.extent != ir.SCALAR or (is_input and node.attr[0] not in ("argument", "run")):
                raise RecipeError(
                    "its result or its state differs between parameters. Compute them from "
                    'arguments, its state and reductions with over="global"'
                )
        frame.skips.append(skip)


class _RunState:
    """The `s` of a skip. A state with a length is a list of traced numbers."""

    def __init__(self, position: int, declared: Mapping[str, tuple[int | None, float]]) -> None:
        vars(self).update(_position=position, _declared=declared, _values={})
        for name, (length, _) in declared.items():
            cells = [Value(self._cell(name, i)) for i in range(1 if length is None else length)]
            self._values[name] = cells[0] if length is None else cells

    def __getattr__(self, name: str) -> Any:
        return Value(UPDATES) + 1 if name == "step" else self._values[self._known(name)]

    def __setattr__(self, name: str, value: Any) -> None:
        self._values[self._known(name)] = value

    def _known(self, name: str) -> str:
        if name not in self._declared:
            raise RecipeError(f"s.{name} is not declared. Write state={{{name!r}: gw.State(())}}")
        return name

    def _cell(self, name: str, index: int) -> ir.Node:
        return ir.given("run", (self._position, name), index)

    def _stores(self) -> list[tuple[Any, ir.Node]]:
        stores = []
        for name, (length, _) in self._declared.items():
            cells = [self._values[name]] if length is None else self._values[name]
            if not isinstance(cells, list | tuple) or len(cells) != (length or 1):
                raise RecipeError(f"s.{name} must stay a list of {length} numbers")
            stores += [(self._cell(name, i).attr[1:], real(cell)) for i, cell in enumerate(cells)]
        return stores
