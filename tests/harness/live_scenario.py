"""Generates the edge cases at the wall-clock time, and compares a deployment's outputs with the reference model."""

import random

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from tests.harness import edge_case_generator, reference_etas
from tests.harness.deployment import wait_until
from tests.harness.reference_model import SECOND, count_rejected_pings

LIVE_SETTINGS = {"refresh": "1s", "models": str(DEMO_MODELS_DIRECTORY), "predict": "pickup-eta,trip-eta,parking"}


class LiveScenario:
    """For a `deployment` with `LIVE_SETTINGS`. A fast clock needs it: the correction moves the watermark to today."""

    def __init__(self, deployment, seed):
        self.events = []
        self._deployment = deployment
        self._rng = random.Random(seed)

    def wait_for_live_watermark(self):
        """Publish an order and wait for its timer. Only then can a later event be a backfill."""
        self.events += edge_case_generator.generate_silent_order("first", get_wall_clock_ms(), current_eta_s=1)
        self._deployment.send_events(self.events)
        wait_until(lambda: any(":timer:" in eta["id"] for eta in self._deployment.read_topic("pickup-etas")))

    def generate_events(self):
        """Return one group of each case. Publish it at once, since it is dated now."""
        now_ms = get_wall_clock_ms()
        suffix = len(self.events)
        events = [
            *edge_case_generator.generate_clock_pings(self._rng, suffix, now_ms),
            *edge_case_generator.generate_backfill(self._rng, suffix, now_ms),
            *edge_case_generator.generate_silent_order(suffix, now_ms, current_eta_s=1),
            *edge_case_generator.generate_fallback_requests(self._rng, suffix, now_ms),
        ]
        self.events += events
        return events

    def assert_expected_outputs(self):
        deployment = self._deployment
        deployment.assert_no_data_loss(self.events)
        deployment.assert_expected_etas(self.events, watermark_ms=get_wall_clock_ms() - SECOND)
        topics = ("pickup-etas", "trip-etas", "parking-difficulty")
        records = [record for topic in topics for record in deployment.read_topic(topic)]
        wrong_ids = reference_etas.find_wrong_models(self.events, records)
        assert not wrong_ids, wrong_ids
        wait_until(self._count_dead_letters, count_rejected_pings(self.events))

    def _count_dead_letters(self):
        return len({(letter["partition"], letter["offset"]) for letter in self._deployment.read_topic("dead-letters")})
