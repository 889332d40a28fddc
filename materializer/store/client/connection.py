"""A connection to Redis. It raises the product's own errors, and never resends what may have run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha1
from importlib.resources import files
from itertools import chain, islice
from typing import Any, Final, Self, TypeAlias

import hiredis
import msgspec
import redis
from redis.crc import key_slot
from redis.sentinel import MasterNotFoundError

from materializer.core.model import names
from materializer.errors import Refused, Unavailable
from materializer.per_process import PerProcess
from materializer.store.client import layout, request_size
from materializer.store.client import url as urls
from materializer.store.client.layout import Shard
from materializer.store.client.locator import Locator
from materializer.store.client.request_size import MAX_ARGUMENTS, LearnedLimit, TooLarge
from materializer.store.keys import ACTIONS, EPOCHS, MEMBERS, META, NEVER, SETUP

Command: TypeAlias = request_size.Command
Meanwhile: TypeAlias = Callable[[], object] | None  # Work to do while Redis does its own.

_pack: Final[Callable[[Any], bytes]] = hiredis.pack_command
_MULTI: Final = _pack(("MULTI",))
# While a Cluster moves a slot key by key, a script could fail midway at a key that has left. It is refused at
# entry if a key that it declares is missing, so each declares one that never exists, and drops it unread.
_PRELUDE: Final = "table.remove(KEYS) "
_SCRIPT_WORDS: Final = 4  # EVALSHA, the script, the number of keys, and the key that never exists.
_REPLICA_WIDE: Final = frozenset(
    {META, SETUP, MEMBERS, EPOCHS, ACTIONS, NEVER}
)  # Shard 0 can answer for these.


class LuaScript:
    """A script from `store/lua`, with Redis's script flags."""

    def __init__(self, name: str, *flags: str) -> None:
        # With a shebang, a Redis that is out of memory refuses the script at entry and never midway.
        shebang = f"#!lua flags={','.join(flags)}\n" if flags else "#!lua\n"
        source = (files("materializer.store") / "lua" / f"{name}.lua").read_text(encoding="utf-8")
        self.text = shebang + _PRELUDE + source
        self.sha = sha1(self.text.encode(), usedforsecurity=False).hexdigest()


class _ShardCount(msgspec.Struct):
    shards: int = 1


@dataclass
class _Family:
    """What a connection shares with those that it makes for shards."""

    count: int | None = None  # Of the store's shards, once it is known.
    by_count: dict[int, list[Any]] = field(default_factory=dict)


class Connection:
    """Sends commands to the store's Redis, and returns the replies unparsed.

    One that is made from a URL stands for the whole store. If that has several shards, it reaches only what
    they have in common, and `for_tenant` and `shards` give the connections that reach the rest.

    Threads can share it. A call that raises may still have run.
    """

    def __init__(self, url: str) -> None:
        target = urls.parse(url)
        self.target = target
        self._locators = PerProcess(partial(Locator, target))  # A forked child gets pools of its own.
        self.limit = LearnedLimit()
        self.shard = Shard()
        self._prefix, self._slot = layout.FIRST_PREFIX, key_slot(META)
        self._family = _Family()
        self._parent: Self | None = None

    def shards(self, count: int | None = None) -> list[Self]:
        """Return a connection to each shard of the store, or of one with `count` shards that is to be made.

        For one shard, or no store, that is the connection to the whole store.
        """
        count = count or (self.shard.of if self.is_part else self._family.count) or self.count_shards() or 1
        if count == 1:
            return [self._whole]
        if count not in self._family.by_count:
            made = [self._whole._bind(Shard(number, count)) for number in range(count)]
            self._family.by_count.setdefault(count, made)
        return self._family.by_count[count]

    def shard_of(self, id_: names.Id) -> Self:
        """Return the connection to the shard that holds an ID's tenant."""
        if self._family.count == 1 and self._parent is None:  # Every read comes this way.
            return self
        shards = self.shards()
        return shards[layout.number_of(id_, len(shards))]

    def for_tenant(self, tenant: str) -> Self:
        """Return the connection to the shard that holds a tenant."""
        return self.shard_of(names.id_of(tenant))

    @property
    def is_part(self) -> bool:
        """Whether this is the connection to one of several shards."""
        return self.shard.of > 1

    @property
    def address(self) -> str:
        """Where this connection leads, for messages. It has no secret."""
        return f"{self.node} (shard {self.shard.number})" if self.is_part else self.target.address

    @property
    def node(self) -> str:
        """The address of the server that last held this shard. It asks no server."""
        owner = self._locator.owners.get(self._slot)
        return "{}:{}".format(*owner) if owner else self.target.address

    def node_of(self, tenant: str) -> str:
        """Return the address of the server that last held a tenant. It asks no server."""
        shards = self.shards(self._family.count or 1)
        return shards[layout.number_of(names.id_of(tenant), len(shards))].node

    def count_shards(self) -> int | None:
        """Ask Redis how many shards the store has. Return None if there is no store.

        Every shard knows, so it does not matter if the first is down or empty.
        """
        failure, silent = None, set()
        for tag in layout.SIGNPOSTS:
            signpost = self._whole._bind(Shard(), tag)
            try:
                with signpost._translate_errors():
                    self._locator.pool(signpost._slot)
                if signpost.node not in silent and (packed := signpost.call("GET", META)) is not None:
                    with suppress(msgspec.DecodeError, UnicodeError):
                        return self.note_shards(msgspec.json.decode(packed, type=_ShardCount).shards)
                    return 1  # `meta.parse` says what is wrong with it.
            except (Unavailable, Refused) as error:
                if not self._locator.is_cluster:
                    raise
                failure = failure or error
                silent.add(signpost.node)
        if failure:
            raise failure
        return self.note_shards(None)

    @property
    def known_shards(self) -> int | None:
        """How many shards the store last said that it has."""
        return self._family.count

    def note_shards(self, count: int | None) -> int | None:
        """Remember how many shards the store has, or with None that Redis must be asked. Returns `count`."""
        self._family.count = count
        return count

    def _bind(self, shard: Shard, tag: bytes | None = None) -> Self:
        bound = copy(self)
        bound.shard, bound._prefix = shard, b"mz:{%b}:" % (tag or shard.tag)
        bound._parent, bound._slot = self, key_slot(bound._prefix)
        return bound

    def retag(self, commands: Iterable[Command]) -> Iterable[Command]:
        """Return the commands with this shard's keys. Only those inside a script's arguments need a call."""
        if self._prefix != layout.FIRST_PREFIX:
            return [layout.retag(command, self._prefix) for command in commands]
        if (self._family.count or 1) > 1 and not self.is_part:
            commands = list(commands)
            if not _REPLICA_WIDE.issuperset(chain.from_iterable(map(layout.keys_in, commands))):
                raise Refused(
                    f"the store at {self.address} has {self._family.count} shards, "
                    "and this operation would reach only one of them"
                )
        return commands

    def everywhere(self, commands: Sequence[Command], first_only: Sequence[Command] = ()) -> None:
        """Run a transaction on each shard in turn. `first_only` is added on shard 0, which goes first."""
        for each in self.shards():
            each.atomically(commands if each.shard.number else [*commands, *first_only])

    @property
    def _whole(self) -> Self:
        return self._parent or self

    @property
    def _locator(self) -> Locator:
        return self._locators.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._locator.close()

    def doubt(self) -> None:
        """Look for the primary again. Call it when in doubt: a primary that was replaced can still answer."""
        self._locator.doubt(self._slot)

    def info(self, *sections: str) -> dict[str, Any]:
        with self._translate_errors():
            return dict(redis.Redis(connection_pool=self._locator.pool(self._slot)).info(*sections))

    def call(self, *command: bytes | str | int) -> Any:
        return self.pipeline([command])[0]

    def atomically(self, commands: Iterable[Command]) -> None:
        """Run commands that other modules of the store have built, as one transaction."""
        self.pipeline(commands, atomic=True)

    def scan(self, command: str, key: bytes, count: int) -> Iterator[list[bytes]]:
        """Yield the pages of an SSCAN, HSCAN or ZSCAN. An element can come more than once."""
        cursor = b""
        while cursor != b"0":
            cursor, page = self.call(command, key, cursor or 0, "COUNT", count)
            yield page

    def save(self) -> None:
        """Write Redis's snapshot file now. Only the sandbox does, so no user needs the permission."""
        self.call("SAVE")

    def pipeline(self, commands: Iterable[Command], *, atomic: bool = False) -> list[Any]:
        """Send the commands over one socket, in order, and return their replies.

        A command with too many arguments for one request is sent in parts, inside one transaction.
        """
        whole, max_arguments = list(commands), self.limit.arguments
        if max(map(len, whole), default=0) <= max_arguments:
            return self._pipeline(whole, atomic)
        parts = [request_size.split(command, max_arguments) for command in whole]
        replies = iter(self._pipeline(chain.from_iterable(parts), atomic=True))
        return [request_size.join(list(islice(replies, len(each)))) for each in parts]

    def _pipeline(self, commands: Iterable[Command], atomic: bool) -> list[Any]:
        with self._translate_errors():
            if not atomic:
                return self._exchange(commands)
            replies: list[Any] = self._exchange([("MULTI",), *commands, ("EXEC",)])[-1]
            for reply in replies:
                if isinstance(reply, redis.RedisError):
                    raise reply
            return replies

    def run(
        self, script: LuaScript, keys: Sequence[bytes], arguments: Command, meanwhile: Meanwhile = None
    ) -> Any:
        """Run a script and return its reply. `keys` must list every key that the script touches."""
        given = _script_arguments(keys, arguments)
        with self._translate_errors():
            try:
                return self._exchange([("EVALSHA", script.sha, *given)], meanwhile)[0]
            except redis.exceptions.NoScriptError:
                return self._exchange([("EVAL", script.text, *given)])[0]

    def run_each(self, calls: Sequence[tuple[LuaScript, Sequence[bytes], Command]]) -> None:
        """Run scripts in one round trip, each with its keys and arguments. One may run twice."""
        with self._translate_errors():
            try:
                self._exchange(
                    ("EVALSHA", script.sha, *_script_arguments(keys, arguments))
                    for script, keys, arguments in calls
                )
            except redis.exceptions.NoScriptError:
                for call in calls:
                    self.run(*call)

    def takes(self, keys: Sequence[bytes], arguments: Command) -> bool:
        """Return whether a script with these keys and arguments is within the limits that we know of."""
        if _SCRIPT_WORDS + len(keys) + len(arguments) > MAX_ARGUMENTS:
            return False
        most = self.limit.size_bytes
        return most is None or len(_pack((*keys, *arguments))) <= most

    def _exchange(self, commands: Iterable[Command], meanwhile: Meanwhile = None) -> list[Any]:
        # The client's own path looks at every argument in Python, which costs more than Redis's work on it.
        packed = [_pack(tuple(command)) for command in self.retag(commands)]
        try:
            return self._send_and_learn(packed, meanwhile)
        except redis.exceptions.MovedError:
            if len(packed) > 1 and packed[0] != _MULTI:
                raise  # The first of them may have run.
            self.doubt()
            return self._send_and_learn(packed, None)

    def _send_and_learn(self, packed: list[bytes], meanwhile: Meanwhile) -> list[Any]:
        """Send requests, and note what the outcome says about the size that the server takes."""
        size_bytes = max(map(len, packed), default=0)
        try:
            replies = self._send(packed, meanwhile)
        except redis.ConnectionError:
            self.limit.note_lost_connection(size_bytes)
            raise
        except redis.ResponseError as error:
            if not request_size.is_refusal(str(error)):
                raise
            self.limit.note_refusal(size_bytes)
            raise TooLarge(
                f"Redis at {self.address} refused a request of {size_bytes:,} bytes for its size: {error}"
            ) from None
        self.limit.note_success(size_bytes)
        return replies

    def _send(self, packed: list[bytes], meanwhile: Meanwhile) -> list[Any]:
        pool = self._locator.pool(self._slot)
        link = pool.get_connection()
        try:
            link.send_packed_command([b"".join(packed)])
            if meanwhile is not None:
                meanwhile()
            return [link.read_response() for _ in packed]
        except BaseException:
            link.disconnect()  # Replies may be left unread.
            raise
        finally:
            pool.release(link)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn redis-py's errors into Refused, if trying again cannot help, or else Unavailable."""
        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise Refused(f"Redis at {self.address} refuses these credentials: {error}") from None
        except redis.RedisError as error:
            self.doubt()
            if isinstance(error, redis.exceptions.AskError | redis.exceptions.TryAgainError):
                raise Unavailable(
                    f"the Cluster at {self.address} is moving the store to another node"
                ) from None
            if isinstance(error, MasterNotFoundError):
                raise Unavailable(
                    f"no Sentinel of {self.address} names a primary: "
                    "they are down, refuse the sentinel_ login, do not know the name, or are in a failover"
                ) from None
            if "DB index is out of range" in str(error) or "SELECT is not allowed" in str(error):
                raise Refused(f"Redis at {self.address} has no database with the URL's number") from None
            # Besides outages: out of memory, read-only after a failover, loading, busy.
            raise Unavailable(f"Redis at {self.address} is unavailable: {error}") from None


def lex_range(key: bytes, low: bytes, high: bytes, limit: int) -> Command:
    """Return the command that reads up to `limit` members of a sorted set, strictly between the bounds."""
    return ("ZRANGEBYLEX", key, b"(" + low, b"(" + high, "LIMIT", 0, limit)


def fields(reply: Sequence[bytes]) -> dict[bytes, bytes]:
    """Pair up the flat reply of HGETALL, or the body of a stream entry."""
    return dict(zip(reply[::2], reply[1::2], strict=True))


def _script_arguments(keys: Sequence[bytes], arguments: Command) -> Command:
    """Return what follows the script in an EVAL or EVALSHA."""
    return (len(keys) + 1, *keys, NEVER, *arguments)
