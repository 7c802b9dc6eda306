"""The subscription order, and the mistakes that a subscription reports."""

from itertools import permutations

import pytest

from curbcast.features.listeners import Listener, RestoreListener, Stage, WatermarkListener
from curbcast.features.topology import Topology
from curbcast.models.registry import TASK_SPECS
from tests.harness.engine_harness import EngineHarness


class StubListener(WatermarkListener):
    def __init__(self, name, stage=Stage.AGGREGATES):
        self.name = name
        self.stage = stage

    def on_watermark(self, watermark_ms):
        pass


def get_subscriber_names(topology):
    return {
        stream: [listener.name for listener in listeners]
        for stream, listeners in vars(topology).items()
        if isinstance(listeners, list)
    }


def test_listeners_are_ordered_by_stage_then_name():
    topology = Topology()
    topology.subscribe_listener(StubListener("a", Stage.REQUESTS))
    topology.subscribe_listener(StubListener("c"))
    topology.subscribe_listener(StubListener("b"))
    assert [listener.name for listener in topology.watermark_listeners] == ["b", "c", "a"]
    assert topology.restore_listeners == []


def test_built_in_operators_run_after_those_that_they_depend_on():
    names = get_subscriber_names(EngineHarness().context.topology)
    assert names["order_output_listeners"] == ["pickup-questions", "parking"]
    assert names["watermark_listeners"] == ["bootstraps", "od-counters", "speeds", "od-forecasts"]
    assert names["restore_listeners"].index("od-counters") < names["restore_listeners"].index("od-forecasts")


def test_order_does_not_depend_on_predict_setting():
    default = EngineHarness()
    for task_names in permutations(TASK_SPECS):
        harness = EngineHarness(predict=",".join(task_names))
        assert get_subscriber_names(harness.context.topology) == get_subscriber_names(default.context.topology)
        assert list(harness.tables) == list(default.tables)
        assert list(harness.engine.tasks) == list(TASK_SPECS)


def test_misspelled_method_is_an_error():
    class MisspelledListener(RestoreListener):
        def on_restored(self):
            pass

    with pytest.raises(TypeError, match="on_restore"):
        MisspelledListener()


def test_method_without_its_interface_is_an_error():
    class UndeclaredListener(Listener):
        name = "undeclared"

        def on_restore(self):
            pass

    with pytest.raises(TypeError, match="does not inherit RestoreListener"):
        Topology().subscribe_listener(UndeclaredListener())


def test_duplicate_name_is_an_error():
    topology = Topology()
    topology.subscribe_listener(StubListener("a"))
    with pytest.raises(ValueError, match="'a'"):
        topology.subscribe_listener(StubListener("a"))
