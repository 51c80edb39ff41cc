"""What `profile` gives for a rank."""

from typing import Literal, TypedDict, get_args

Part = Literal["data", "forward", "backward", "optimizer", "communication", "other"]
PARTS: tuple[Part, ...] = get_args(Part)


class Profile(TypedDict):
    seconds: dict[Part, float]
    """A step's mean."""
    trace: str
    """The path of a Chrome trace, on that rank's machine."""
    steps: int
