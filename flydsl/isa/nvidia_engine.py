"""How a `Bulk` instruction sees the machine: as flat lists of lanes and addresses, however many each lane has."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from flydsl.errors import FaultKind
from flydsl.isa.meaning import Array


class Data(NamedTuple):
    """`origins` is shaped like `values`, and is nonzero where they are undefined. It is None if all are defined."""

    values: Array
    origins: Array = None

    def moved(self, move: Callable[[Array], Array]) -> Data:
        return Data(move(self.values), None if self.origins is None else move(self.origins))


class Engine(Protocol):
    """A lane is a number. An operand can be read only through `values` or `registers`.

    `owners` is one lane, or has the lane that makes each access.
    """

    @property
    def active(self) -> Array:
        """The lanes that are switched on, in order."""

    def groups(self, size: int) -> Array:
        """The active lanes in rows of `size` neighbours. It is a fault if a row is not whole."""

    def values(self, operand: Any, lanes: Array = None) -> Array:
        """An operand that must be defined, in `lanes` or else in each active lane."""

    def uniform(self, operand: Any, groups: Array) -> Array:
        """An operand that must be the same along each row of `groups`."""

    def registers(self, operands: Sequence[Any], dtype: Any) -> Data:
        """The bits of the operands, side by side, with a row for each active lane."""

    def fail(self, kind: FaultKind, lane: int, message: str) -> None: ...

    def align(self, owners: Array, addresses: Array, multiple: int) -> None:
        """It is a fault if an address is not such a multiple."""

    def read_global(self, owner: int, addresses: Array, dtype: Any) -> Array: ...

    def write_global(self, owner: int, addresses: Array, data: Data) -> None: ...

    def read_shared(self, owners: Array, addresses: Array, dtype: Any, queue: Hashable = None) -> Data:
        """A row of 16 bytes for each address. With a queue, they stay locked until its owner's wait retires them."""

    def write_shared(self, owners: Array, addresses: Array, data: Data) -> None: ...

    def deliver(self, owner: int, rank: int | None, addresses: Array, values: Array, mbarrier: int) -> None:
        """Writes rows of 16 bytes into a block of the cluster, and counts them at that block's mbarrier.

        Nothing may touch them until a thread has waited for that phase.
        """

    def pending(self, data: Data) -> Data:
        """The same, but undefined until it passes through `wait`."""

    def wait(self, queue: Hashable, pending: int, groups: Array, data: Data) -> Data:
        """Retires all but the newest groups, for each row of lanes as a whole; gives `data` as it is afterwards."""

    def fence_proxy(self) -> None:
        """Lets asynchronous instructions read what ordinary stores have written."""
