"""Looking at the programs that an optimizer has built."""

from gradweld.runtime.program.commands import Sweep


def executors(opt):
    return list(opt._engine.executors.kept.values())


def commands(opt, kind=object):
    """Those of its one program, after a step."""
    (executor,) = executors(opt)
    return [command for command in executor.program.commands if isinstance(command, kind)]


def launches(opt):
    return len(commands(opt, Sweep))
