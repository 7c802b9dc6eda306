"""Lets an upgraded worker start without a new model whose topic it may not write."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.topics import TopicRefused, ensure_worker_topics, ensure_writable_topic

log = logging.getLogger("curbcast.worker")


def prepare_topics(settings: Settings, topic_kinds: Mapping[str, str]) -> Settings:
    """Create the missing topics of a worker that reads `topic_kinds`, and return the settings to run it with.

    They are `settings` itself, unless an optional model's topic is refused. Raises `KafkaUnavailable`.
    """
    refusals = _find_refused_tasks(settings)
    permitted_settings = settings
    if refusals:
        permitted_settings = replace(settings, predict=",".join(name for name in TASK_SPECS if name not in refusals))
    try:
        ensure_worker_topics(permitted_settings, topic_kinds)
    except TopicRefused:
        # The worker cannot start, so its error lists the optional topics too.
        ensure_worker_topics(settings, topic_kinds)
    for name, error in refusals.items():
        topic = settings.topic(TASK_SPECS[name].topic)
        log.warning("%s is off until this worker restarts with access to the topic %s: %s", name, topic, error)
    return permitted_settings


def _find_refused_tasks(settings: Settings) -> dict[str, TopicRefused]:
    """Return the error of each optional model whose topic is refused, if `settings.predict` is at its default."""
    refusals = {}
    for name, spec in TASK_SPECS.items():
        if spec.is_optional and settings.predict == "all":
            try:
                ensure_writable_topic(settings, spec.topic)
            except TopicRefused as error:
                refusals[name] = error
    return refusals
