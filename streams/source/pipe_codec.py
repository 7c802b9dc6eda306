"""Encodes and decodes the reader process's replies. Each interned courier id crosses the pipe once."""

import logging

import msgspec
from msgspec.structs import replace

from curbcast.schemas.errors import CurbcastError
from curbcast.streams.kafka.records import encode_msgpack
from curbcast.streams.source.input_batch import InputBatch

# A message that is not a batch, sent pickled: an error, a log record, or None for "connected" or "busy".
type Notification = CurbcastError | logging.LogRecord | None

_decode_reply = msgspec.msgpack.Decoder(InputBatch | bytes).decode


class BatchEncoder:
    """Every encoded batch must reach one `ReplyDecoder`, in order."""

    def __init__(self) -> None:
        self._courier_ids: list[str] = []
        self._sent_id_count = 0

    def encode_batch(self, batch: InputBatch) -> bytes:
        omitted_id_count = self._sent_id_count if batch.courier_ids is self._courier_ids else 0
        self._courier_ids = batch.courier_ids
        self._sent_id_count = len(batch.courier_ids)
        new_ids = batch.courier_ids[omitted_id_count:]
        return encode_msgpack(replace(batch, courier_ids=new_ids, omitted_id_count=omitted_id_count))


class ReplyDecoder:
    def __init__(self) -> None:
        self._courier_ids: list[str] = []

    def decode_reply(self, message: bytes) -> InputBatch | bytes:
        """Return the batch in `message`, or the bytes of a notification.

        Batches share one `courier_ids` list for as long as they did in the reader.
        """
        reply: InputBatch | bytes = _decode_reply(message)
        if isinstance(reply, InputBatch):
            if reply.omitted_id_count:
                self._courier_ids += reply.courier_ids
            else:
                self._courier_ids = reply.courier_ids
            reply.courier_ids = self._courier_ids
            reply.omitted_id_count = 0
        return reply
