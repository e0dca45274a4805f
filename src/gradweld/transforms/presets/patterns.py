"""Short selectors for sets of parameters, so that a generated recipe can be read."""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import Selector, select

Path = tuple[str, ...]


def selector(wanted: Sequence[Parameter], everyone: Sequence[Parameter]) -> Selector:
    """Selects exactly `wanted`. Names that differ only in their indices share one glob."""
    paths = [tuple(glob.escape(parameter.name).split(".")) for parameter in wanted]
    others = set(everyone).difference(wanted)
    return select(*_globs(paths, others, max(map(len, paths))))


def _globs(paths: Iterable[Path], others: Collection[Parameter], depth: int) -> Iterator[str]:
    """An index may become `*` within the first `depth` segments."""
    alike: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        key = tuple("*" if i < depth and part.isdigit() else part for i, part in enumerate(path))
        alike[key].append(path)
    for key, group in alike.items():
        columns = zip(*group, strict=True)
        pattern = ".".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
        if len(group) > 1 and any(map(select(pattern).matches, others)):
            # The innermost index is the likeliest to count layers of different kinds.
            yield from _globs(group, others, max(i for i, part in enumerate(key) if part == "*"))
        else:
            yield pattern
