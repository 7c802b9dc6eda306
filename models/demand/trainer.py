"""Trains the top-pair network on the busiest pairs, and the shared network on a sample of the other pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch
from torch import nn

from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand import fitting
from curbcast.models.demand.dataset import DatasetBuilder, LabeledInterval, collect_labeled_intervals, select_top_pairs
from curbcast.models.demand.feature_definitions import LAG_AVAILABILITY_FEATURES, FeatureSelection, list_feature_names
from curbcast.models.demand.feature_sources import LagAvailability
from curbcast.models.demand.fitting import PUBLISHED_RMGC_INPUTS, RATIO_NETWORK_INPUTS, Tensors, to_tensors
from curbcast.models.demand.graphs import PairGraph, build_graphs
from curbcast.models.demand.networks import RatioEnsemble, RatioMlp, RatioNetwork, SharedPairNetwork
from curbcast.models.demand.options import DEFAULT_VARIANT, PUBLISHED_VARIANT
from curbcast.models.demand.predictor import (
    SHARED_PAIR_NETWORK,
    TOP_PAIR_NETWORK,
    DemandModel,
    DemandModelParameters,
    NetworkRunner,
)
from curbcast.models.demand.rmgc import PublishedStEdRmgc, StEdRmgc
from curbcast.models.demand.top_pairs import TopPairs
from curbcast.models.demand.validation import build_validation_rows, validate_model
from curbcast.models.runtime.onnx_model import create_onnx_session
from curbcast.models.training.export import export_to_onnx
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.loop import TrainingConfig
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import WEEK

MIN_INTERVALS = 12
MIN_REQUESTS = 100
_MIN_SHARED_ROWS = 100
_VALIDATION_FRACTION = 0.15
_MIN_VALIDATION_INTERVALS = 3
_MAX_VALIDATION_MS = 4 * WEEK
_REFIT_COUNT = 2
# A lag availability counts as seen in training if a tenth of the rows reach it.
_AVAILABILITY_QUANTILE = 0.9
_EXPORT_ROW_COUNT = 3


def train_model(job: TrainingJob) -> TrainingResult:
    """Train the variant of `job` on its history. Raise `CurbcastError` if the history is too short."""
    calendar = job.context.calendar
    intervals = collect_labeled_intervals(job.scoring_events, job.options.pairs)
    _check_history_size(intervals, job.context.settings.interval)
    validation_count = min(round(len(intervals) * _VALIDATION_FRACTION), _MAX_VALIDATION_MS // calendar.interval_ms)
    validation_count = max(validation_count, _MIN_VALIDATION_INTERVALS)
    validation_intervals = intervals[-validation_count:]

    zone_ids, pairs = select_top_pairs(intervals, job.options.pairs)
    top_pairs = TopPairs(pairs)
    feature_names = list_feature_names()
    selection = FeatureSelection.from_names(feature_names)
    builder = DatasetBuilder(
        top_pairs=top_pairs,
        selection=selection,
        calendar=calendar,
        rng=np.random.default_rng(job.seed),
        report_progress=job.report_progress,
    )
    is_published = job.variant == PUBLISHED_VARIANT
    train_set = builder.build_dataset(intervals[:-validation_count], simulate_cold_start=not is_published)
    validation_set = builder.build_dataset(validation_intervals, simulate_cold_start=False)

    extra_metrics: dict[str, object] = {"intervals": len(intervals), "validation intervals": validation_count}
    trainer = _NetworkTrainer(job, top_pairs, selection)
    top_train_set = to_tensors(train_set.top_pair_arrays)
    top_validation_set = to_tensors(validation_set.top_pair_arrays)
    first_member = None
    if job.variant == DEFAULT_VARIANT:
        first_member = trainer.train_ratio_network(RatioMlp(top_pairs, selection), top_train_set, top_validation_set)
    else:
        graphs = trainer.build_rmgc_graphs(top_train_set)
        trainer.train_rmgc_network(graphs, top_train_set, top_validation_set)
        extra_metrics["graphs"] = list(graphs)
    trainer.train_shared_network(to_tensors(train_set.shared_arrays), to_tensors(validation_set.shared_arrays))

    parameters = DemandModelParameters(
        zones=zone_ids,
        top_pairs=pairs,
        max_lag_availability=_compute_max_lag_availability(train_set.top_pair_arrays["city"], selection),
        blend_weights=trainer.blend_weights,
    )
    job.report_progress("scoring the validation set")
    model = DemandModel(parameters, selection, _create_network_runner(trainer.files))
    scores = validate_model(model, validation_intervals, calendar)
    extra_metrics["RMSE, other pairs"] = scores.other_pairs
    if first_member is not None:
        # The scores are the first member's alone, because the other members also train on the validation set.
        trainer.train_ensemble(*first_member, top_train_set, top_validation_set)
    return TrainingResult(
        files=trainer.files,
        feature_names=list(feature_names),
        parameters=msgspec.to_builtins(parameters),
        metric_name="RMSE, busiest pairs",
        scores=scores.top_pairs,
        extra_metrics=extra_metrics,
        validation_rows=build_validation_rows(model, validation_intervals, calendar),
    )


@dataclass(frozen=True)
class _NetworkTrainer:
    """Each `train_*` method fits a network, and records its ONNX file and its blend weight under the file's name."""

    job: TrainingJob
    top_pairs: TopPairs
    selection: FeatureSelection
    files: dict[str, bytes] = field(default_factory=dict)
    blend_weights: dict[str, float] = field(default_factory=dict)

    def train_ratio_network(
        self, network: RatioNetwork, train_set: Tensors, validation_set: Tensors
    ) -> tuple[RatioNetwork, TrainingConfig]:
        """Return the fitted `network` and the configuration for its refits."""
        network, refit_config = fitting.fit_ratio_network(network, train_set, validation_set, self.job.report_progress)
        self._export_top_pair_network(network, validation_set, RATIO_NETWORK_INPUTS)
        predictions = fitting.predict_top_pairs(network, validation_set, RATIO_NETWORK_INPUTS)
        self.blend_weights[TOP_PAIR_NETWORK] = fitting.choose_blend_weight(predictions, validation_set)
        return network, refit_config

    def train_ensemble(
        self, first_member: RatioNetwork, config: TrainingConfig, train_set: Tensors, validation_set: Tensors
    ) -> None:
        """Add members that also train on `validation_set`, which is the newest data."""
        full_set = {name: torch.cat([train_set[name], validation_set[name]]) for name in train_set}
        members = [first_member]
        for _ in range(_REFIT_COUNT):
            network = RatioMlp(self.top_pairs, self.selection)
            members.append(fitting.refit_ratio_network(network, full_set, config, self.job.report_progress))
        self._export_top_pair_network(RatioEnsemble(members), validation_set, RATIO_NETWORK_INPUTS)

    def build_rmgc_graphs(self, train_set: Tensors) -> dict[str, PairGraph]:
        if self.job.variant == "no-graphs":
            return {}
        registry = self.job.context.get_operator(OdCounterOperator).counters.zones
        geometries = [registry.get_geometry(zone_id) for zone_id in self.top_pairs.zones]
        history = train_set["labels"].double().numpy()
        return build_graphs(geometries, self.top_pairs.origins, self.top_pairs.dests, history)

    def train_rmgc_network(self, graphs: dict[str, PairGraph], train_set: Tensors, validation_set: Tensors) -> None:
        if self.job.variant != PUBLISHED_VARIANT:
            use_lstm = self.job.variant != "no-lstm"
            ratio_network = StEdRmgc(self.top_pairs, self.selection, graphs.values(), use_lstm=use_lstm)
            self.train_ratio_network(ratio_network, train_set, validation_set)
            return
        network = PublishedStEdRmgc(graphs.values(), mean_counts=train_set["labels"].mean(0))
        network = fitting.fit_published_rmgc(network, train_set, validation_set, self.job.report_progress)
        self._export_top_pair_network(network, validation_set, PUBLISHED_RMGC_INPUTS)
        self.blend_weights[TOP_PAIR_NETWORK] = 1.0

    def train_shared_network(self, train_set: Tensors, validation_set: Tensors) -> None:
        """With too few rows, the network stays untrained with a blend weight of 0, which selects the fallback."""
        network = SharedPairNetwork(self.selection)
        blend_weight = 0.0
        if min(len(train_set["labels"]), len(validation_set["labels"])) >= _MIN_SHARED_ROWS:
            network = fitting.fit_shared_network(network, train_set, validation_set, self.job.report_progress)
            predictions = fitting.predict_shared_pairs(network, validation_set)
            blend_weight = fitting.choose_blend_weight(predictions, validation_set)
        # The example pairs are synthetic, because `train_set` may have none.
        example_inputs = {
            "pairs": torch.linspace(-1, 1, _EXPORT_ROW_COUNT)[:, None].repeat(1, len(self.selection.shared_pair)),
            "zones": train_set["zones"][:_EXPORT_ROW_COUNT],
            "origins": torch.zeros(_EXPORT_ROW_COUNT, dtype=torch.int64),
            "dests": torch.zeros(_EXPORT_ROW_COUNT, dtype=torch.int64),
        }
        self.files[SHARED_PAIR_NETWORK] = export_to_onnx(network, example_inputs)
        self.blend_weights[SHARED_PAIR_NETWORK] = blend_weight

    def _export_top_pair_network(self, network: nn.Module, dataset: Tensors, input_names: tuple[str, ...]) -> None:
        example_inputs = {name: dataset[name][-_EXPORT_ROW_COUNT:] for name in input_names}
        self.files[TOP_PAIR_NETWORK] = export_to_onnx(network, example_inputs)


def _check_history_size(intervals: list[LabeledInterval], interval_setting: str) -> None:
    request_count = sum(interval.label.counts.total for interval in intervals)
    if len(intervals) < MIN_INTERVALS or request_count < MIN_REQUESTS:
        raise CurbcastError(
            f"od-demand needs {MIN_INTERVALS} whole intervals of {interval_setting} after the first, with "
            f"{MIN_REQUESTS} requests in total, from --trips or --od-counts; "
            f"there are {len(intervals)} intervals with {request_count} requests"
        )


def _compute_max_lag_availability(city_features: Array, selection: FeatureSelection) -> LagAvailability:
    columns = [list(selection.city).index(name) for name in LAG_AVAILABILITY_FEATURES]
    quantiles = np.quantile(city_features[:, columns], _AVAILABILITY_QUANTILE, axis=0, method="lower")
    return LagAvailability(*quantiles.tolist())


def _create_network_runner(files: Mapping[str, bytes]) -> NetworkRunner:
    sessions = {name: create_onnx_session(content) for name, content in files.items()}

    def run_network(name: str, inputs: Mapping[str, Array]) -> Array:
        session, input_names, output_names = sessions[name]
        (output,) = session.run(output_names, {input_name: inputs[input_name] for input_name in input_names})
        return np.asarray(output)

    return run_network
