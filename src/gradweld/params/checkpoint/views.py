"""Recording the view under which a parameter's state has shapes of its own.

Under another view, state of the same size means something else.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradweld.compiler.ir.call import View
from gradweld.compiler.ir.program import TracedState
from gradweld.params.checkpoint.format import Entry, recorded

# A distributed checkpoint loads only the keys that both sides have. A key of their own would keep
# older checkpoints from loading, so the notes join a list of names that every group has had.
LIST = "int8"


def notes(name: str, ndim: int, states: Iterable[TracedState]) -> list[str]:
    """One note if the parameter has state with a shape of its own, and otherwise none."""
    found = described(ndim, states)
    return [] if found is None else [_prefix(name) + found]


def saved(entry: Entry) -> str | None:
    """None if the checkpoint does not say."""
    prefix = _prefix(entry.name)
    found = (note for note in recorded(entry.group, LIST) if note.startswith(prefix))
    return next((note.removeprefix(prefix) for note in found), None)


def described(ndim: int, states: Iterable[TracedState]) -> str | None:
    views = {_text(state.shaped.view, ndim) for state in states if state.shaped is not None}
    return " and ".join(sorted(views)) or None


def _text(view: View, ndim: int) -> str:
    given = view._replace(stacked=view.stacked and ndim > 2, flatten=False)._asdict()
    shown = (f"{key}={value}" for key, value in given.items() if value != getattr(View(), key))
    return f"view({', '.join(shown)})"


def _prefix(name: str) -> str:
    return f"the matrices of {name}: "
