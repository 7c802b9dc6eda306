"""What a worker prepares or keeps for its next stream task, so that the shards do not wait for it."""

from contextlib import ExitStack, closing

from curbcast.streams.checkpoint.retained_state import RetainedState
from curbcast.streams.kafka.sink import KafkaSink
from curbcast.streams.source.reader_process import ReaderProcess
from curbcast.streams.worker.context import WorkerContext


class Handover:
    """A task takes everything before it can fail, so the task after a failure inherits nothing."""

    def __init__(self, context: WorkerContext) -> None:
        self.retained_state: RetainedState | None = None
        self._context = context
        self._clients: tuple[KafkaSink, ReaderProcess] | None = None
        self._resources = ExitStack()

    def start_clients(self) -> tuple[KafkaSink, ReaderProcess]:
        """Return the next task's producer and reader process. The first call starts them, and does not wait."""
        if self._clients is None:
            settings = self._context.settings
            monitor = self._context.topic_monitor
            # A request for a missing topic's metadata would wait for it to appear.
            topics = [topic for topic in monitor.topic_kinds if topic not in monitor.optional_topics]
            self._clients = (
                self._resources.enter_context(closing(KafkaSink(settings, self._context.output_monitor.resend_buffer))),
                self._resources.enter_context(closing(ReaderProcess(settings, topics))),
            )
        return self._clients

    def take_clients(self, resources: ExitStack) -> tuple[KafkaSink, ReaderProcess]:
        """Return the clients of `start_clients`, which are then closed with `resources`."""
        clients = self.start_clients()
        self._clients = None
        resources.enter_context(self._resources.pop_all())
        return clients

    def take_retained_state(self) -> RetainedState | None:
        retained_state = self.retained_state
        self.retained_state = None
        return retained_state

    def close(self) -> None:
        self._resources.close()
