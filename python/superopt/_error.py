"""The one exception of the package."""

from typing import Literal

Kind = Literal["invalid", "unsupported", "io", "unavailable", "out_of_memory", "failed"]


class Error(Exception):
    """A failure, with one message that names its cause. `kind` says what class of failure it is."""

    __module__ = "superopt"

    def __init__(self, message: str, kind: Kind = "invalid") -> None:
        super().__init__(message)
        self.kind = kind
