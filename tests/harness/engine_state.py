"""Captures all of an engine's state, for tests that assert that nothing changed."""

from curbcast.models.eta.task import EtaTask


def capture_state(harness):
    """Return all state, with the tables' changes since the last call or `discard_changes`."""
    state = {name: (table.encode_rows(), table.take_changes()) for name, table in harness.tables.items()}
    state["counters"] = dict(harness.diagnostic_counts)
    for name, task in harness.engine.tasks.items():
        state[name, "queue"] = len(task.scoring_queue)
        state[name, "drift"] = repr(vars(task.drift_monitor))
        if isinstance(task, EtaTask):
            state[name, "calibrations"] = task._tracker.calibrator.calibrations.tobytes()
    for name, deployed_models in harness.models.items():
        state[name, "constants"] = dict(deployed_models.active._constants)
    return state
