"""Shortcuts for running queries on an `EngineHarness`."""

import msgspec
import pytest
from onnx import TensorProto, helper

from curbcast.models.runtime.onnx_model import CUSTOM_VARIANT, ModelMetadata, OnnxModel
from curbcast.schemas.queries import Explanation, ExplanationQuery, OrderQuoteQuery, QuotedEta
from curbcast.streams.query_runner import QueryRunner

STANDARD_GROUPS = {"distance", "other_stops", "store_history", "traffic", "parking", "position_age"}


def build_linear_model(weights, task_name="pickup-eta"):
    """Return a user's own model: 100 s plus the inputs times their `weights`. It fails if an input is missing."""
    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "weights", "bias"], ["eta_s"])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, len(weights)])],
        [helper.make_tensor_value_info("eta_s", TensorProto.FLOAT, [None, 1])],
        [
            helper.make_tensor("weights", TensorProto.FLOAT, [len(weights), 1], list(weights.values())),
            helper.make_tensor("bias", TensorProto.FLOAT, [1], [100]),
        ],
    )
    content = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()
    metadata = ModelMetadata(
        task=task_name,
        version="own",
        variant=CUSTOM_VARIANT,
        features=list(weights),
        inputs=list(weights),
        conditions={},
        trained_from=0,
        trained_until=0,
        seed=0,
        validation={},
        parameters={"input": "x"},
    )
    return OnnxModel(metadata, {"model": content})


def explain_order(harness, order_id, ts, task_name="pickup-eta"):
    """Return the explanation and its seconds by group, after checking that they add up."""
    result = QueryRunner(harness.engine).run_query(ExplanationQuery(order_id, task_name, ts), harness.models)
    explanation = msgspec.json.decode(result.body, type=Explanation)
    seconds = {contribution.group: contribution.seconds for contribution in explanation.contributions}
    assert sum(seconds.values()) == pytest.approx(explanation.eta_s - explanation.base_s, abs=1e-6)
    assert seconds.keys() >= STANDARD_GROUPS
    return explanation, seconds


def quote_order(harness, assignment, courier_ids=None, nearest=None):
    result = QueryRunner(harness.engine).run_query(OrderQuoteQuery(assignment, courier_ids, nearest), harness.models)
    return {quote.courier_id: quote for _, quote in result.quotes}


def assert_quote_equals_record(quote, record):
    expected = msgspec.convert(record, QuotedEta, from_attributes=True)
    # ONNX Runtime's result depends slightly on the batch size, which can change the rounding.
    assert msgspec.structs.asdict(quote) == pytest.approx(msgspec.structs.asdict(expected), abs=0.11)
    assert quote.late_probability == pytest.approx(expected.late_probability, abs=0.002)
