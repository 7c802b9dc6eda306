"""Converts an ETA task's columns to one object for each request and label, which assertions can compare."""

from curbcast.features.operator import Label, PredictionRequest


def list_events(batches):
    """Return the requests and labels of the `EtaEvents` in `batches`, in order. Features are a dict of all columns."""
    events = []
    for batch in batches:
        requests = batch.requests
        rows = zip(requests.keys, requests.rows["ts"].tolist(), requests.values.tolist(), strict=True)
        batch_events = [
            PredictionRequest(key, ts, dict(zip(requests.layout.names, values, strict=True)))
            for key, ts, values in rows
        ]
        labels = zip(batch.label_keys, batch.labels.tolist(), strict=True)
        for label_index, (key, (ts, ended_at_ms, request_count, _)) in enumerate(labels):
            batch_events.insert(request_count + label_index, Label(key, ts, ended_at_ms or None))
        events += batch_events
    return events
