"""Consumes the output topics for the demo's status display."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

from curbcast.client import Client
from curbcast.models.registry import PREDICTION_TOPICS, SPECS_BY_TOPIC
from curbcast.schemas.errors import escape_control_characters
from curbcast.schemas.predictions import DeadLetter, OdDemand, OrderEta, Prediction
from curbcast.schemas.settings import Settings

_DEDUPLICATION_WINDOW_SIZE = 50_000


class PredictionMonitor:
    """Keeps each prediction topic's counts by model and its latest prediction. `resources` owns the consumers."""

    def __init__(self, resources: ExitStack, settings: Settings) -> None:
        client = Client(settings)
        self._streams = {
            topic: resources.enter_context(
                client.predictions(record_type, from_beginning=True, remember=_DEDUPLICATION_WINDOW_SIZE)
            )
            for topic, record_type in PREDICTION_TOPICS.items()
        }
        self._dead_letters = resources.enter_context(client.predictions(DeadLetter, from_beginning=True))
        self.counts_by_topic: dict[str, Counter[str]] = {topic: Counter() for topic in PREDICTION_TOPICS}
        self.latest_predictions: dict[str, Prediction] = {}
        self.event_count = 0
        self.dead_letter_count = 0

    def poll_topics(self) -> None:
        self.dead_letter_count += len(self._dead_letters.poll())
        for topic, stream in self._streams.items():
            predictions = stream.poll()
            if not predictions:
                continue
            self.counts_by_topic[topic].update(prediction.model for prediction in predictions)
            previous = self.latest_predictions.get(topic, predictions[0])
            self.latest_predictions[topic] = max(previous, *predictions, key=partial(_get_display_rank, topic))

    def get_pending_topics(self, since_ms: int) -> list[str]:
        """Returns the topics that have no prediction yet, or only pickup ETAs from before `since_ms`."""
        current_topics = {
            topic
            for topic, prediction in self.latest_predictions.items()
            if not isinstance(prediction, OrderEta) or prediction.ts >= since_ms
        }
        return [topic for topic in PREDICTION_TOPICS if topic not in current_topics]

    def format_status_lines(self) -> list[str]:
        """Returns one line for each topic that has a prediction: its name, count and latest prediction."""
        lines = []
        for topic, spec in SPECS_BY_TOPIC.items():
            if topic in self.latest_predictions:
                prediction_count = self.counts_by_topic[topic].total()
                summary = spec.summarize_record(self.latest_predictions[topic])
                lines.append(escape_control_characters(f"{topic:<18} {prediction_count:>7,}  {summary}"))
        return lines


def _get_display_rank(topic: str, prediction: Prediction) -> tuple[int, float]:
    """Returns a sort key that ranks by event time and, among one interval's forecasts, by the zone's demand."""
    request_count = sum(prediction.demand.values()) if isinstance(prediction, OdDemand) else 0
    return SPECS_BY_TOPIC[topic].get_event_time(prediction), request_count
