"""The root records that a worker has read or written, so that it need not fetch them again.

An entry can be out of date. The commit checks its stamp, as it does for a record that was just fetched. So
only work that ends in a commit may read from here.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Final

from materializer.store import keys

_ENTRY_BYTES: Final = 250  # What Python needs for an entry besides its value.


class RootCache:
    """Holds root records as Redis does, by key and behind their stamps, in at most `most_bytes`.

    Once it is full it takes no new ones. A backlog that cycles through more memories than fit would otherwise
    push each of them out before its next turn.
    """

    def __init__(self, most_bytes: int) -> None:
        self._values: dict[bytes, bytes] = {}
        self._free_bytes = most_bytes

    def __len__(self) -> int:
        return len(self._values)

    def has_all(self, wanted: Iterable[bytes]) -> bool:
        return all(map(self._values.__contains__, wanted))

    def read(
        self, wanted: list[bytes], fetch: Callable[[list[bytes]], list[bytes | None]]
    ) -> list[bytes | None]:
        """Return the values of any keys. Those that are not here come from one call of `fetch`."""
        values = list(map(self._values.get, wanted))
        missing = [key for key, value in zip(wanted, values, strict=True) if value is None]
        if not missing:
            return values
        fetched = dict(zip(missing, fetch(missing), strict=True))
        self.keep({key: value for key, value in fetched.items() if value and key.startswith(keys.ROOT)})
        return list(map(fetched.get, wanted, values))

    def keep(self, roots: Mapping[bytes, bytes | None]) -> None:
        """Store these roots, as far as there is room. None removes an entry."""
        values, free_bytes = self._values, self._free_bytes
        for key, value in roots.items():
            if old := values.get(key):
                free_bytes += len(old) + _ENTRY_BYTES
            if value and (size := len(value) + _ENTRY_BYTES) <= free_bytes:
                values[key], free_bytes = value, free_bytes - size
            elif old:
                del values[key]
        self._free_bytes = free_bytes
