"""How many examples a generated test gets.

By default they are few, and the same on every run. A campaign draws new ones, here 50 times as
many: `GRADWELD_CAMPAIGN=50 make test ARGS=tests/generated`.
"""

import os

from hypothesis import HealthCheck, settings

_CAMPAIGN = float(os.environ.get("GRADWELD_CAMPAIGN") or 0)


def examples(count, **more):
    return settings(
        max_examples=max(round(count * (_CAMPAIGN or 1)), 1),
        derandomize=not _CAMPAIGN,
        database=None,
        deadline=None,
        print_blob=True,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        **more,
    )


def numbers(count):
    """The seeds of a test that draws its own cases."""
    return range(max(round(count * (_CAMPAIGN or 1)), 1))
