"""Finding the parameters that a rule updates together, such as the two factors of a LoRA."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from gradweld.errors import RecipeError
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import Selector, named, select

# One name or pattern for each member. Each `*` stands for the same text in all of them.
Patterns = Sequence[str]


def selector(declared: Iterable[Patterns]) -> Selector:
    patterns = [pattern for each in declared for pattern in each]
    return select(*(pattern if "*" in pattern else named([pattern]) for pattern in patterns))


def check(declared: Iterable[Patterns]) -> None:
    for each in declared:
        is_text = not isinstance(each, str) and all(isinstance(name, str) for name in each)
        if not is_text or len({*each}) < max(len(each), 2) or len({n.count("*") for n in each}) > 1:
            raise RecipeError(
                f'a tuple is different names or patterns with as many *, such as ("*lora_A*", '
                f'"*lora_B*"); got {each!r}'
            )


def find(
    declared: Iterable[Patterns], parameters: Sequence[Parameter], alike: bool
) -> dict[Parameter, tuple[Parameter, ...]]:
    """For each parameter that is in a tuple, all of its members."""
    known = {name: parameter for parameter in parameters for name in parameter.names}
    found: dict[Parameter, tuple[Parameter, ...]] = {}
    for patterns in declared:
        for names in dict.fromkeys(_names(patterns, known)):
            if missing := [name for name in names if name not in known]:
                present = next(name for name in names if name in known)
                raise RecipeError(f"{present} goes with {missing[0]}, which the optimizer lacks")
            members = tuple(known[name] for name in names)
            if alike and len({member.tensor.shape for member in members}) > 1:
                raise RecipeError(f"{' and '.join(names)} go together, so they need one shape")
            for member in members:
                if found.setdefault(member, members) != members or len({*members}) < len(members):
                    raise RecipeError(f"{member.name} can be only one member of one tuple")
    return found


def _names(patterns: Patterns, known: dict[str, Parameter]) -> Iterator[tuple[str, ...]]:
    """The names of each tuple of which any member is known."""
    if "*" not in patterns[0]:
        yield from [tuple(patterns)] * any(name in known for name in patterns)
        return
    pieces = [pattern.split("*") for pattern in patterns]
    for own in pieces:
        for match in filter(
            None, map(re.compile("(.*)".join(map(re.escape, own))).fullmatch, known)
        ):
            texts = *match.groups(), ""
            yield tuple("".join(map(str.__add__, each, texts)) for each in pieces)
