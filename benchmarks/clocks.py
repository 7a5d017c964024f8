"""Processor time, which other programs on the machine disturb less than they do the time on the clock."""

import resource
from collections.abc import Callable


def _used() -> tuple[float, float]:
    own = resource.getrusage(resource.RUSAGE_SELF)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime, children.ru_utime + children.ru_stime


def processor_seconds(action: Callable[[], object]) -> tuple[float, float]:
    "What `action` takes in this process, and in the workers that have ended by the time that it has."
    own_before, children_before = _used()
    action()
    own, children = _used()
    return own - own_before, children - children_before
