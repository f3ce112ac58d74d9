"""The error that refcomp raises for what it cannot do, and the user's line that it names."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Location:
    """A line of the user's program."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def describe(self) -> str:
        """The place and, where the source is at hand, the line itself."""
        place = f"{self.file}:{self.line} in {self.function}"
        return f"{place}\n    {self.text}" if self.text else place


class RefcompError(Exception):
    """refcomp cannot run this program. The message gives the place, the cause and a way forward.

    Code that does not know the user's line leaves `location` out; the compiled function fills it
    in as the error passes through.
    """

    __module__ = "refcomp"

    def __init__(self, cause: str, advice: str = "", location: Location | None = None) -> None:
        super().__init__(cause, advice)
        self.cause, self.advice, self.location = cause, advice, location

    def __str__(self) -> str:
        place = self.location.describe() if self.location else ""
        return "\n".join(part for part in (place, self.cause, self.advice) if part)


class UnsupportedError(RefcompError):
    """The program needs something that its back end has declared it does not have."""


class VerificationError(RefcompError):
    """Under `verify`, a call differed from plain NumPy. `location` is the first line that did."""

    __module__ = "refcomp"

    stage = "unknown"  # the part of the compiler at fault
    script: os.PathLike[str] | None = None  # a reduced program that shows it
