"""A connection to Redis that fails in the product's terms and never retries by itself."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha1
from importlib.resources import files
from typing import Any, Final, Self, TypeAlias
from urllib.parse import urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from materializer.errors import MaterializerError, Refused, Unavailable

Command: TypeAlias = Sequence[bytes | str | int]
Meanwhile: TypeAlias = Callable[[], object] | None  # Work to do while Redis does its own.

_TIMEOUT_S: Final = 5.0
_pack: Final[Callable[[Any], bytes]] = hiredis.pack_command


class Script:
    def __init__(self, name: str, *flags: str) -> None:
        # With a shebang, a Redis that is out of memory refuses the script at entry and never midway.
        shebang = f"#!lua flags={','.join(flags)}\n" if flags else "#!lua\n"
        self.text = shebang + (files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")
        self.sha = sha1(self.text.encode(), usedforsecurity=False).hexdigest()


class Connection:
    """Replies are Redis's own, unparsed. A call that raises may still have run."""

    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
            )
            pool = self._redis.connection_pool
            settings = pool.connection_kwargs
            pool.connection_class(**settings)  # Finds unknown options. It does not connect.
            is_sound = settings["protocol"] == 2 and "decode_responses" not in settings
        except (ValueError, TypeError, redis.RedisError):
            is_sound = False  # The library's message can quote the URL, and with it a password.
        # The library takes a database that is not a number for database 0.
        if not is_sound or not ("path" in settings or re.fullmatch("/?[0-9]*/?", urlsplit(url).path)):
            raise MaterializerError(
                "the Redis URL should look like redis://HOST:PORT/DB, or rediss://... for TLS. "
                "Its options can be those of redis-py, except protocol and decode_responses"
            )
        self.address: str = settings.get("path") or f"{settings.get('host')}:{settings.get('port', 6379)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._redis.close()

    def info(self, *sections: str) -> dict[str, Any]:
        with self._translated():
            return dict(self._redis.info(*sections))

    def call(self, *command: bytes | str | int) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Iterable[Command], *, atomic: bool = False) -> list[Any]:
        """All the commands go over one socket, in order."""
        with self._translated():
            if not atomic:
                return self._exchange(commands)
            replies: list[Any] = self._exchange([("MULTI",), *commands, ("EXEC",)])[-1]
            for reply in replies:
                if isinstance(reply, redis.RedisError):
                    raise reply
            return replies

    def run(
        self, script: Script, keys: Sequence[bytes], arguments: Command, meanwhile: Meanwhile = None
    ) -> Any:
        with self._translated():
            try:
                return self._exchange([("EVALSHA", script.sha, len(keys), *keys, *arguments)], meanwhile)[0]
            except redis.exceptions.NoScriptError:
                return self._exchange([("EVAL", script.text, len(keys), *keys, *arguments)])[0]

    def _exchange(self, commands: Iterable[Command], meanwhile: Meanwhile = None) -> list[Any]:
        # The client's own path looks at every argument in Python, which costs more than Redis's work on it.
        packed = [_pack(tuple(command)) for command in commands]
        pool = self._redis.connection_pool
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
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
            raise Refused(f"Redis at {self.address} refuses these credentials: {error}") from None
        except redis.RedisError as error:
            if "DB index is out of range" in str(error):
                raise Refused(f"Redis at {self.address} has no database with the URL's number") from None
            # Besides outages: out of memory, read-only after a failover, loading, busy.
            raise Unavailable(f"Redis at {self.address} is unavailable: {error}") from None


def fields(reply: Sequence[bytes]) -> dict[bytes, bytes]:
    """Pair up the flat reply of HGETALL, or the body of a stream entry."""
    return dict(zip(reply[::2], reply[1::2], strict=True))
