"""Trains the delivery model."""

from curbcast.features.eta.delivery_providers import cross_model
from curbcast.features.eta.delivery_providers.history import DeliveryHistoryValues
from curbcast.models.order_eta.mstn4pat import PAPER_FEATURE_NAMES
from curbcast.models.order_eta.trainer import TrainerConfig, train_order_model
from curbcast.models.training.job import TrainingJob, TrainingResult

TRAINER_CONFIG = TrainerConfig(
    outcome_name="delivered",
    optional_column_groups=(
        ("current_eta_at",),
        ("route_eta_s",),
        ("pickup_by",),
        ("deliver_by",),
        cross_model.FEATURE_NAMES,
        # An order that was assigned before the task was added has none of these.
        DeliveryHistoryValues._fields,
    ),
    candidate_groups={"pickup estimate": ("pickup_estimate_s", "fallback_leg_s")},
    paper_feature_names=(*PAPER_FEATURE_NAMES, "dropoff_lat", "dropoff_lng", "trip_m", "dropoff_m", "carried_s"),
)


def train_model(job: TrainingJob) -> TrainingResult:
    """Train the variant `job.variant`. Raise `CurbcastError` if the history has too few delivered orders."""
    return train_order_model(job, TRAINER_CONFIG)
