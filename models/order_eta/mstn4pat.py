"""MSTN4PAT (Wang, Wen, Guo, Lin and Wan): attention over a courier's waiting orders, with two auxiliary tasks."""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.duration_encoding import DurationEncoding
from curbcast.models.training.scaler import QuantileScaler

# The paper predicts only at the assignment. `elapsed_s` is zero then, and distinguishes the later updates.
PAPER_FEATURE_NAMES = ("courier_lat", "courier_lng", "lat", "lng", "open_orders", "distance_m", "elapsed_s")
# The target order's deadlines, and the other inputs of the fallback, which a network must beat to be served.
BASELINE_FEATURE_NAMES = ("pickup_by_s", "deliver_by_s", "carried_orders", "current_eta_s", "route_eta_s")

_ATTENTION_HEAD_COUNT = 8
# Includes index 0, for a missing or rare type.
_POI_TYPE_COUNT = 35
_WEEKDAY_COUNT = 7
# The boundaries between the nine periods of the day.
_PERIOD_START_HOURS = (7, 9, 11, 13, 15, 17, 19, 21)
# Whether another order reaches its outcome after the target order (0) or before it (1).
_SEQUENCE_CLASS_COUNT = 2
_MAX_LOG_SCALE = 8
_MASKED_ATTENTION_SCORE = -1e9


@dataclass(frozen=True, kw_only=True)
class Mstn4patConfig:
    """The network's size, and the switches of the paper's ablations."""

    # The columns of the feature matrix.
    feature_names: tuple[str, ...]
    width: int
    block_count: int
    # The auxiliary task that predicts whether each waiting order's outcome precedes that of the target order.
    use_order_task: bool = True
    # The auxiliary task that predicts the time of each waiting order's outcome.
    use_time_task: bool = True
    # If False, the head is a plain MLP instead of Wide & Deep.
    use_wide_head: bool = True
    # The features of the target order.
    target_feature_names: tuple[str, ...] = PAPER_FEATURE_NAMES
    # If False, the weekday is ignored, since a short history has too few days to train its embedding.
    use_weekday: bool = True
    # If True, training follows the paper: durations on a linear scale, and no weight decay or averaging.
    is_published: bool = False


class TaskOutputs(NamedTuple):
    """Times are encoded by the network's `DurationEncoding`. The output of a disabled auxiliary task is None."""

    eta: Tensor
    log_scale: Tensor
    # Shaped (rows, waiting orders, classes).
    sequence_logits: Tensor | None
    # Shaped (rows, waiting orders).
    waiting_etas: Tensor | None


class Mstn4pat(nn.Module):
    """Takes the feature matrix `x` and `waiting`, the result of `build_waiting_order_features`."""

    columns: Tensor
    poi_codes: Tensor
    period_starts: Tensor

    def __init__(self, config: Mstn4patConfig, x: Array, waiting: Array, encoding: DurationEncoding) -> None:
        """`x` and `waiting` are training rows, from which the scalers and the vocabulary of POI types are fitted."""
        super().__init__()
        self.config = config
        self._feature_index = {name: index for index, name in enumerate(config.feature_names)}
        self.encoding = encoding
        width = config.width
        # The target order, and the embeddings of the weekday, the period and the POI type.
        context_width = 4 * width
        columns = [self._feature_index[name] for name in config.target_feature_names]
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("poi_codes", _build_poi_vocabulary(x[:, self._feature_index["poi_code"]]))
        self.register_buffer("period_starts", torch.tensor(_PERIOD_START_HOURS).float())
        is_present, order_features = split_presence_flag(torch.from_numpy(waiting))
        self.target_scaler = QuantileScaler(x[:, columns])
        self.order_scaler = QuantileScaler(order_features[is_present].numpy())
        # A scaler gives a score and a missing-value indicator for each feature.
        self.ends = _create_mlp(2 * len(columns), width, width)
        self.weekday = _create_zero_embedding(_WEEKDAY_COUNT, width)
        self.period = _create_zero_embedding(len(_PERIOD_START_HOURS) + 1, width)
        self.poi = _create_zero_embedding(_POI_TYPE_COUNT, width)
        self.order = nn.Linear(2 * order_features.shape[-1], width)
        order_width = width
        if config.use_order_task:
            self.sequence_in = _ConditionedLinear(order_width, context_width, width)
            self.sequence_out = _create_mlp(width, width, _SEQUENCE_CLASS_COUNT)
            order_width += _SEQUENCE_CLASS_COUNT
        if config.use_time_task:
            self.timing_in = _ConditionedLinear(order_width, context_width, width)
            self.blocks = nn.ModuleList(_TransformerBlock(width) for _ in range(config.block_count))
            self.timing_out = nn.Linear(width, 1)
        self.fusion = _MaskedAttention(width)
        self.deep = nn.Sequential(_create_mlp(context_width + width, width, width), nn.ReLU())
        self.wide = nn.Linear(context_width + width, width) if config.use_wide_head else None
        self.out = nn.Linear(2 * width if config.use_wide_head else width, 1)
        self.spread = nn.Linear(width + 1, 1)

    def compute_task_outputs(self, x: Tensor, waiting: Tensor) -> TaskOutputs:
        """Return the outputs of the main task and of the enabled auxiliary tasks for `x` and `waiting`."""
        is_present, order_features = split_presence_flag(waiting)
        target = self.ends(self.target_scaler(x[:, self.columns]))
        context = torch.cat((target, *self._embed_context(x)), 1)
        scaled_orders = self.order_scaler(order_features.flatten(0, 1))
        orders = self.order(scaled_orders).reshape(*order_features.shape[:-1], self.config.width)
        sequence_logits = None
        if self.config.use_order_task:
            sequence_logits = self.sequence_out(self.sequence_in(orders, context).relu())
            orders = torch.cat((orders, sequence_logits.softmax(2)), 2)
        waiting_etas = None
        if self.config.use_time_task:
            orders = self.timing_in(orders, context)
            for block in self.blocks:
                orders = block(orders, is_present)
            waiting_etas = self.timing_out(orders).squeeze(2)
        attended = self.fusion(target.unsqueeze(1), orders, is_present).squeeze(1)
        fused = torch.cat((context, attended), 1)
        deep = self.deep(fused)
        eta = self.out(torch.cat((self.wide(fused), deep), 1) if self.wide else deep)
        log_scale = self.spread(torch.cat((deep, eta), 1).detach()) - 1
        return TaskOutputs(eta.squeeze(1), log_scale.squeeze(1), sequence_logits, waiting_etas)

    @override
    def forward(self, x: Tensor, waiting: Tensor) -> Tensor:
        """Return (rows, 2): the ETA and its expected absolute error, in seconds."""
        outputs = self.compute_task_outputs(x, waiting)
        scale = outputs.log_scale.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
        return torch.stack(self.encoding.decode_estimates(outputs.eta, scale), 1)

    def compute_loss(self, x: Tensor, waiting: Tensor, label_s: Tensor, waiting_labels_s: Tensor) -> Tensor:
        """Return each row's unweighted sum of the task losses. NaN in `waiting_labels_s` marks an unlabelled order.

        The loss of the error scale is detached, so it trains only its own head.
        """
        outputs = self.compute_task_outputs(x, waiting)
        error = outputs.eta - self.encoding.encode_durations(label_s)
        scale_loss = error.detach().abs() * (-outputs.log_scale).exp() + outputs.log_scale
        loss = self.encoding.compute_loss(error) + scale_loss
        is_labelled = ~waiting_labels_s.isnan()
        waiting_labels_s = waiting_labels_s.nan_to_num()
        weights = is_labelled / is_labelled.sum(1, keepdim=True).clamp(min=1)
        if outputs.sequence_logits is not None:
            classes = (waiting_labels_s < label_s.unsqueeze(1)).long()
            order_losses = functional.cross_entropy(outputs.sequence_logits.transpose(1, 2), classes, reduction="none")
            loss = loss + (order_losses * weights).sum(1)
        if outputs.waiting_etas is not None:
            time_losses = self.encoding.compute_loss(
                outputs.waiting_etas - self.encoding.encode_durations(waiting_labels_s)
            )
            loss = loss + (time_losses * weights).sum(1)
        return loss

    def _embed_context(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Without `use_weekday`, every row has the same embedding.
        weekday = x[:, self._feature_index["weekday"]].long() * int(self.config.use_weekday)
        period = (x[:, self._feature_index["hour"], None] >= self.period_starts).long().sum(1)
        is_poi_type = x[:, self._feature_index["poi_code"], None] == self.poi_codes
        poi_type = (is_poi_type.long() * torch.arange(1, _POI_TYPE_COUNT)).sum(1)
        return self.weekday(weekday), self.period(period), self.poi(poi_type)


def split_presence_flag(waiting: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask of the orders in `waiting` that are not padding, and the features after that flag."""
    return waiting[..., 0] > 0, waiting[..., 1:]


class _ConditionedLinear(nn.Module):
    """A linear layer over each order concatenated with the context, whose term is computed once for all orders."""

    def __init__(self, order_width: int, context_width: int, output_width: int) -> None:
        super().__init__()
        self.order = nn.Linear(order_width, output_width)
        self.context = nn.Linear(context_width, output_width, bias=False)

    @override
    def forward(self, orders: Tensor, context: Tensor) -> Tensor:
        output: Tensor = self.order(orders) + self.context(context).unsqueeze(1)
        return output


class _MaskedAttention(nn.Module):
    """Multi-head attention over the orders that are not padding. If there are none, each head outputs zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_width = width // _ATTENTION_HEAD_COUNT
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    @override
    def forward(self, queries: Tensor, orders: Tensor, is_present: Tensor) -> Tensor:
        query = self._split_heads(self.query(queries))
        key = self._split_heads(self.key(orders))
        value = self._split_heads(self.value(orders))
        is_padding = ~is_present[:, None, None, :]
        scores = (query @ key.transpose(2, 3) / self.head_width**0.5).masked_fill(is_padding, _MASKED_ATTENTION_SCORE)
        heads = scores.softmax(3).masked_fill(is_padding, 0) @ value
        output: Tensor = self.out(heads.transpose(1, 2).flatten(2))
        return output

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], _ATTENTION_HEAD_COUNT, self.head_width).transpose(1, 2)


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = _MaskedAttention(width)
        self.mlp = _create_mlp(width, width, width)
        self.first_norm = nn.LayerNorm(width)
        self.second_norm = nn.LayerNorm(width)

    @override
    def forward(self, orders: Tensor, is_present: Tensor) -> Tensor:
        orders = self.first_norm(orders + self.attention(orders, orders, is_present))
        output: Tensor = self.second_norm(orders + self.mlp(orders))
        return output


def _build_poi_vocabulary(poi_codes: Array) -> Tensor:
    """Return the most frequent of `poi_codes`, padded with -1, which matches no code."""
    codes, counts = np.unique(poi_codes[~np.isnan(poi_codes)], return_counts=True)
    vocabulary = np.full(_POI_TYPE_COUNT - 1, -1, np.float32)
    vocabulary[: len(codes)] = codes[np.argsort(-counts, kind="stable")[: len(vocabulary)]]
    return torch.from_numpy(vocabulary)


def _create_zero_embedding(size: int, width: int) -> nn.Embedding:
    """With zero initialization, a category that training never saw has no effect."""
    return nn.Embedding(size, width, _weight=torch.zeros(size, width))


def _create_mlp(input_size: int, width: int, output_size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, output_size))
