"""Running a call's function on stacks of equal matrices, and rescuing those on which it fails.

An argument or a result is a stack with an entry for each matrix, a list of such stacks, or a float.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from gradweld.compiler.ir.call import Placeholder, TracedCall
from gradweld.errors import RecipeError
from gradweld.linalg import decompositions

# Gives new copies each time, so that the function may change them in place and still run again.
Arguments = Callable[[], list[Any]]


class StackedFunction:
    def __init__(self, call: TracedCall) -> None:
        self._call = call
        # False once the function has turned out not to work under `torch.vmap`.
        self._can_map = True

    @property
    def runs_once(self) -> bool:
        """Whether the function runs only once on its arguments, with no retry."""
        return self._call.batched and not self._call.otherwise

    def __call__(self, arguments: Arguments, names: Sequence[str]) -> list[Any]:
        """`names` has the name of each matrix's parameter."""
        if not self._call.otherwise:
            return self._apply(arguments, names)
        if (results := self._attempt(arguments, names)) is not None:
            return results
        given = arguments()
        return joined([self._rescued(rows(given, slice(i, i + 1)), n) for i, n in enumerate(names)])

    def _rescued(self, given: list[Any], name: str) -> list[Any]:
        """The results for one matrix of a stack in which some have failed."""
        first = next(tensor for tensor in tensors_in(given) if tensor.is_floating_point())
        changes: list[Callable[[torch.Tensor], torch.Tensor]] = [torch.clone, _widened]
        for change in changes[: 1 if first.dtype is torch.float64 else 2]:
            if (results := self._attempt(partial(_each, given, change), [name], first)) is not None:
                return results
        warnings.warn(
            f"{self._call.name} failed on {name}, also in fp64. Its last good result is kept",
            RuntimeWarning,
            stacklevel=2,
        )
        return [given[argument.number] for argument in self._call.otherwise]

    def _attempt(
        self, arguments: Arguments, names: Sequence[str], like: torch.Tensor | None = None
    ) -> list[Any] | None:
        try:
            results = self._apply(arguments, names)
        except RuntimeError as error:
            if not decompositions.has_failed(error):
                raise
            return None
        results = results if like is None else _each(results, partial(_narrowed, like))
        # One wait for a device, however many results there are.
        finite = [tensor.isfinite().all() for tensor in tensors_in(results)]
        return results if not finite or torch.stack(finite).all() else None

    def _apply(self, arguments: Arguments, names: Sequence[str]) -> list[Any]:
        given = arguments()
        try:
            if self._call.batched:
                return self._plain(*given)
            if len(names) > 1 and self._can_map:
                try:
                    return self._mapped(given)
                except (RuntimeError, ValueError) as error:
                    if decompositions.has_failed(error):
                        raise
                    # vmap fails on a branch on a value. The loop below repeats any real error.
                    self._can_map, given = False, arguments()
            return joined([rows(self._plain(*rows(given, i)), None) for i in range(len(names))])
        except Exception as error:
            error.add_note(f"in the call of {self._call.name} on {', '.join(dict.fromkeys(names))}")
            raise

    def _mapped(self, given: list[Any]) -> list[Any]:
        dims = tuple(None if isinstance(argument, float) else 0 for argument in given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(torch.vmap(self._plain, dims)(*given))

    def _plain(self, *given: Any) -> list[Any]:
        call = self._call
        found = call.function(*filled(call.arguments, given))
        results = [found] if call.results == 1 else found
        if not isinstance(results, tuple | list) or len(results) != call.results:
            raise RecipeError(f"{call.name} must return {call.results} results")
        for result in results:
            if not all(map(torch.is_tensor, result if isinstance(result, list) else [result])):
                raise RecipeError(
                    f"each result of {call.name} must be a tensor, or a list of them for state "
                    f"with a list of shapes; got {type(result).__name__}. For several, pass "
                    "results="
                )
        return list(results)


def filled(template: Any, given: Sequence[Any]) -> Any:
    """A call's arguments, with each `Placeholder` replaced by its value."""
    return _filled(template, given, set())


def _filled(template: tuple[Any, ...], given: Sequence[Any], used: set[int]) -> tuple[Any, ...]:
    parts = list(template)
    for place, part in enumerate(template):
        if type(part) is tuple:
            parts[place] = _filled(part, given, used)
        elif isinstance(part, Placeholder):
            # Equal values are one argument, and the function may change either in place.
            value = given[part.number]
            parts[place] = _each([value], torch.clone)[0] if part.number in used else value
            used.add(part.number)
    return tuple(parts)


def rows(values: list[Any], index: int | slice | None) -> list[Any]:
    """Indexes each stack."""
    return _each(values, lambda stack: stack[index])


def contiguous(values: list[Any]) -> list[Any]:
    return _each(values, torch.Tensor.contiguous)


def joined(parts: Sequence[list[Any]]) -> list[Any]:
    """Concatenates the stacks of several argument lists of one form into new ones."""

    def join(column: Sequence[Any]) -> Any:
        if isinstance(first := column[0], torch.Tensor):
            return torch.cat(list(column))
        return joined(column) if isinstance(first, list) else first

    return list(map(join, zip(*parts, strict=True)))


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, list):
        for value in values:
            yield from tensors_in(value)
    elif isinstance(values, torch.Tensor):
        yield values


def _each(values: list[Any], change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    return [
        _each(x, change) if isinstance(x, list) else change(x) if torch.is_tensor(x) else x
        for x in values
    ]


def _widened(x: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return decompositions.in_fp64(x).clone()
    return x.cpu() if x.is_mps else x.clone()


def _narrowed(like: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return decompositions.like(x, like) if x.is_floating_point() else x.to(like.device)
