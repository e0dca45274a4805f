"""Running a call's function on stacks of equal matrices, and rescuing those on which it fails.

An argument or a result is a stack with an entry for each matrix, a list of such stacks, or a float.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, repeat
from typing import Any

import torch
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from gradweld.compiler.ir.call import Placeholder, TracedCall
from gradweld.errors import RecipeError
from gradweld.interop.tensors import layout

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
        dtype = next(tensor.dtype for tensor in tensors_in(given) if tensor.is_floating_point())
        for wide in dict.fromkeys([dtype, torch.float64]):
            results = self._attempt(partial(_converted, given, wide), [name], dtype)
            if results is not None:
                return results
        warnings.warn(
            f"{self._call.name} failed on {name}, also in fp64. Its last good result is kept",
            RuntimeWarning,
            stacklevel=2,
        )
        return [given[argument.number] for argument in self._call.otherwise]

    def _attempt(
        self, arguments: Arguments, names: Sequence[str], dtype: torch.dtype | None = None
    ) -> list[Any] | None:
        try:
            results = self._apply(arguments, names)
        except LinAlgError:
            return None
        results = results if dtype is None else _converted(results, dtype)
        return results if all(tensor.isfinite().all() for tensor in tensors_in(results)) else None

    def _apply(self, arguments: Arguments, names: Sequence[str]) -> list[Any]:
        given = arguments()
        try:
            if self._call.batched:
                return self._plain(*given)
            if len(names) > 1 and self._can_map:
                try:
                    return self._mapped(given)
                except LinAlgError:
                    raise
                except (RuntimeError, ValueError):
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
    used: set[int] = set()

    def fill(part: Any) -> Any:
        if not isinstance(part, Placeholder):
            return tuple(map(fill, part)) if type(part) is tuple else part
        # Equal values are one argument, and the function may change either in place.
        value, is_repeat = given[part.number], part.number in used
        used.add(part.number)
        return _each([value], torch.clone)[0] if is_repeat else value

    return fill(template)


def rows(values: list[Any], index: int | slice | None) -> list[Any]:
    """Indexes each stack."""
    return _each(values, lambda stack: stack[index])


def joined(parts: Sequence[list[Any]], owned: Sequence[bool] = ()) -> list[Any]:
    """Concatenates the stacks of several argument lists of one form into one list.

    The stacks are new, unless the caller gives the values away, as `owned` says for each.
    """

    def join(column: Sequence[Any], is_owned: bool) -> Any:
        first = column[0]
        if not isinstance(first, torch.Tensor):
            return joined(column) if isinstance(first, list) else first
        if is_owned and _are_consecutive(column):
            shape = sum(map(len, column)), *first.shape[1:]
            return first.as_strided(shape, layout.contiguous(shape))
        return torch.cat(list(column))

    return list(map(join, zip(*parts, strict=True), chain(owned, repeat(False))))


def _are_consecutive(stacks: Sequence[torch.Tensor]) -> bool:
    """Whether the stacks are consecutive parts of one contiguous stack."""
    ends = (a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(stacks))
    first, last = (stacks[i].untyped_storage().data_ptr() for i in (0, -1))
    return first == last and all(ends) and all(map(torch.Tensor.is_contiguous, stacks))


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


def _converted(values: list[Any], dtype: torch.dtype) -> list[Any]:
    return _each(values, lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True))
