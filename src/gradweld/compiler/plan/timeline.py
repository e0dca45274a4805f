"""When each value of a step becomes known.

A step is a series of rounds. In each, every program makes at most one pass, and then the totals
whose terms are known are combined. So that "after the pass" and "after the totals" differ, time
runs in halves: round r starts at 2r, its pass ends at 2r + 1, and its totals are known at 2r + 2.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import Node
from gradweld.compiler.ir.program import CALL_WEIGHT, SCALE, SKIPPED, Program, Skip, Total
from gradweld.errors import RecipeError


def round_at(time: int) -> int:
    """The first round that starts at or after `time`."""
    return (time + 1) // 2


class Timeline:
    """The rounds that all programs, on all ranks, keep to.

    Nothing is written before round `write`, by when every reduction has been seen. `late_scale`
    says that ranks learn the window's weight only with the totals of round 0.
    """

    def __init__(self, programs: Iterable[Program], late_scale: bool) -> None:
        programs = list(programs)
        self._late_scale = late_scale
        self._total_rounds: dict[Hashable, int] = {}
        # When each call on a tuple runs, which all its members must agree on.
        self._together: dict[Hashable, int] = {}
        self.write = 0
        # The skips, and the first round that starts with their verdict known.
        found = {skip.position: skip for program in programs for skip in program.skips}
        self.skips: list[Skip] = [found[position] for position in sorted(found)]
        self.verdict = int(bool(self.skips))
        totals = [n for p in programs for n in ir.walk(p.roots) if n.op == "total"]
        # A total waits for its slowest term in any program, so iterate to the fixed point.
        for _ in range(len(totals) + sum(len(program.together) for program in programs) + 4):
            before = self.write, self.verdict, dict(self._total_rounds), dict(self._together)
            last = self._advance(programs)
            if before == (self.write, self.verdict, self._total_rounds, self._together):
                break
        else:
            raise RecipeError(
                "a global reduction spans both a parameter and another whose new weight it reads. "
                "Give that transform only one of the two with on="
            )
        self.rounds = max(last, self.write) + 1
        self.totals: list[list[Total]] = [[] for _ in range(self.rounds)]
        # Sorted, because this is also the layout of the message between pipeline stages.
        for total in sorted({node.attr for node in totals}, key=repr):
            self.totals[self._total_rounds[total.key]].append(total)

    def round_of(self, total: Total) -> int:
        return self._total_rounds[total.key]

    def times(self, program: Program) -> dict[Node, int]:
        """The earliest time at which each node is known."""
        times: dict[Node, int] = {}
        for node in ir.walk(program.roots):
            time = max((times[arg] for arg in node.args), default=0)
            if node is SCALE or node is CALL_WEIGHT:
                time = 2 * self._late_scale
            elif node is SKIPPED:
                time = 2 * self.verdict
            elif node.op == "total":
                time = 2 * self._total_rounds.get(node.attr.key, 0) + 2
            elif node.op == "call":
                # After the guard's verdict, so that no decomposition sees a NaN.
                time = max(time, times[program.finite], self._together.get(node.attr.together, 0))
                # A joint call moves state of its own, so it must know of a skip too.
                time = 2 * round_at(max(time, times[program.allowed] * node.attr.joint))
            elif ir.sweeps(node):
                time = 2 * round_at(time) + 1
            times[node] = time
        return times

    def write_round(self, program: Program, times: Mapping[Node, int]) -> int:
        return max(self.write, *(round_at(times[node]) for node in program.write_inputs))

    def _advance(self, programs: list[Program]) -> int:
        last = 0
        for program in programs:
            times = self.times(program)
            for node in (node for node in times if node.op == "total"):
                earlier = self._total_rounds.get(node.attr.key, 0)
                self._total_rounds[node.attr.key] = max(earlier, times[node.args[0]] // 2)
            for node in program.together:
                key = node.attr.together
                self._together[key] = max(self._together.get(key, 0), times[node])
            for node in (node for skip in program.skips for node in skip.roots):
                self.verdict = max(self.verdict, round_at(times[node]))
            self.write = self.write_round(program, times)
            last = max(last, self.write, *self._total_rounds.values())
        return last
