"""What a database must do, so that the SQL is written once."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Cursor:
        """Run one statement, with `?` for each parameter."""


class Database(Protocol):
    """Runs a plain function of a connection as one transaction, without blocking the loop."""

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Once begun it finishes, even if the caller is cancelled."""

    async def aclose(self) -> None: ...


def marks(values: Sequence[object]) -> str:
    """The placeholders for `IN (...)`."""
    return ",".join("?" * len(values))
