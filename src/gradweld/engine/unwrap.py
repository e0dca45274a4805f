"""Reaching an optimizer's engine, also through the wrappers that trainers put around it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradweld.errors import RecipeError

if TYPE_CHECKING:
    from gradweld.engine.step import Engine


def engine_of(optimizer: Any) -> Engine:
    inner = optimizer
    while not hasattr(inner, "_engine"):
        if (inner := getattr(inner, "optimizer", None)) is None:
            raise RecipeError(f"this needs a gw.Optimizer; got {type(optimizer).__name__}")
    return inner._engine  # type: ignore[no-any-return]
