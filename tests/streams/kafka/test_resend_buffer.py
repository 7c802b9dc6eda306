import msgspec

from curbcast.schemas.events import Ping
from curbcast.schemas.internal import ErasureRequest, RelayedPings
from curbcast.schemas.settings import HOUR, MINUTE
from curbcast.streams.kafka.resend_buffer import ResendBuffer
from curbcast.streams.source.wall_clock import get_wall_clock_ms


def list_keys(buffer, topic):
    return [key for batch in buffer.list_batches(topic) for _, key in batch.iter_records()]


def test_oldest_batches_are_evicted_by_size_and_by_age():
    buffer = ResendBuffer(max_bytes=35_000)
    for index in range(10):
        buffer.add_batch("ab"[index % 2], -1, [(b"x" * 10_000, str(index))])
    buffer.expire_batches(get_wall_clock_ms() + HOUR - MINUTE)
    assert (list_keys(buffer, "a"), list_keys(buffer, "b")) == (["8"], ["7", "9"])
    buffer.expire_batches(get_wall_clock_ms() + HOUR + MINUTE)
    assert not list_keys(buffer, "b")


def test_resent_relay_record_omits_an_erased_courier_with_a_fast_clock():
    erased_at_ms = 1_700_000_000_000
    pings = [Ping(courier_id, erased_at_ms + 20_000, 52.5, 13.4) for courier_id in ("erased", "other")]
    buffer = ResendBuffer()
    buffer.add_erasure(ErasureRequest(courier_id="erased", ts=erased_at_ms))
    value = buffer.remove_erased_pings(msgspec.msgpack.encode(RelayedPings(pings[-1].ts, pings)))
    assert msgspec.msgpack.decode(value, type=RelayedPings).pings == pings[1:]
