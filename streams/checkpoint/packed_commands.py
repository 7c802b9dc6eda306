"""Sends Redis commands that hiredis has encoded. redis-py's pipeline encodes each argument in Python."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import hiredis
import redis

from curbcast.streams.checkpoint.online_store_commands import RedisCommand

# hiredis's type stub allows only commands of one element.
pack_command = cast(Callable[[RedisCommand], bytes], hiredis.pack_command)


class PackedConnection:
    """One connection, so all its commands reach the same server process. Methods raise `redis.RedisError`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def execute_commands(self, commands: Iterable[RedisCommand]) -> list[Any]:
        """Send `commands` in one write, and return their replies."""
        return self._execute_packed_commands(list(map(pack_command, commands)))

    def execute_transaction(self, packed_commands: Iterable[bytes]) -> list[Any]:
        """Run `packed_commands` atomically and return their replies. Raises `redis.WatchError` if none ran."""
        commands = [pack_command(("MULTI",)), *packed_commands, pack_command(("EXEC",))]
        replies: list[Any] | None = self._execute_packed_commands(commands)[-1]
        if replies is None:
            raise redis.WatchError
        for reply in replies:
            if isinstance(reply, redis.RedisError):
                raise reply
        return replies

    def _execute_packed_commands(self, packed_commands: Sequence[bytes]) -> list[Any]:
        self._connection.send_packed_command([b"".join(packed_commands)])
        return [self._connection.read_response() for _ in packed_commands]


@contextmanager
def borrow_connection(client: redis.Redis) -> Iterator[PackedConnection]:
    """Yield a connection from the pool of `client`. After an exception it is closed, since replies may be unread."""
    connection = client.connection_pool.get_connection()
    try:
        yield PackedConnection(connection)
    except BaseException:
        connection.disconnect()
        raise
    finally:
        client.connection_pool.release(connection)
