"""Withholds a model while a view that it needs has not yet covered its window."""

from curbcast.features.context import ProcessingContext
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import DeployedModels


class ModelReadinessGate:
    """Selects the models of one task that can serve at the watermark of `context`, which must have views."""

    def __init__(self, context: ProcessingContext) -> None:
        # A deployment without views does not compile their kernels.
        from curbcast.features.views.view_operator import ViewOperator

        self._context = context
        self._views = context.get_operator(ViewOperator)
        self._ready_models = DeployedModels()

    def select_ready_models(self, models: DeployedModels) -> DeployedModels:
        """Return `models` without those that must wait. The previous model, or the fallback, replaces the active one.

        Equal consecutive results are the same object.
        """
        filling_names = self._views.list_filling_features(self._context.watermark_ms)
        if not filling_names:
            return models
        active = models.active
        if active and self._must_wait(active, filling_names):
            active = None if models.previous and self._must_wait(models.previous, filling_names) else models.previous
        shadow = None if models.shadow and self._must_wait(models.shadow, filling_names) else models.shadow
        if (ready_models := DeployedModels(active, shadow)) != self._ready_models:
            self._ready_models = ready_models
        return self._ready_models

    def _must_wait(self, model: OnnxModel, filling_names: frozenset[str]) -> bool:
        """Return whether `model` needs any of `filling_names`, and count a notice if so."""
        names = sorted(filling_names.intersection(model.metadata.definitions))
        if names:
            counter_name = f"batches in which {model.model_id} waited for the window of {names[0]} to fill"
            self._context.diagnostic_counts[counter_name] += 1
        return bool(names)
