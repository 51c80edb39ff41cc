"""Finding objects of the script's that never pass through busrun."""

import gc
from typing import TypeVar

Kind = TypeVar("Kind")


def instances_of(kind: type[Kind]) -> list[Kind]:
    """Those of its subclasses too. It scans the heap, which takes some tens of milliseconds."""
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), kind)]
