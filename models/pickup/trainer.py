"""Trains the pickup model."""

from curbcast.features.eta.pickup_providers import cross_model
from curbcast.models.order_eta.mstn4pat import PAPER_FEATURE_NAMES
from curbcast.models.order_eta.trainer import TrainerConfig, train_order_model
from curbcast.models.training.job import TrainingJob, TrainingResult

TRAINER_CONFIG = TrainerConfig(
    outcome_name="picked-up",
    optional_column_groups=(
        ("current_eta_at",),
        ("route_eta_s",),
        ("pickup_by",),
        ("deliver_by", "dropoff_lat", "dropoff_lng"),
        cross_model.FEATURE_NAMES,
    ),
    candidate_groups={"courier": ("courier_slowness", "courier_late_s", "courier_pickups")},
    paper_feature_names=PAPER_FEATURE_NAMES,
)


def train_model(job: TrainingJob) -> TrainingResult:
    """Train the variant `job.variant`. Raise `CurbcastError` if the history has too few picked-up orders."""
    return train_order_model(job, TRAINER_CONFIG)
