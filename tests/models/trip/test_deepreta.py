from itertools import batched, chain, islice

import mmh3
import numpy as np
import pytest
import torch
from torch.nn.functional import elu

from curbcast.features.eta.trip_features import FEATURE_NAMES
from curbcast.models.trip.bucket_embedding import BucketEmbedding
from curbcast.models.trip.columns import COORDINATES, get_column_indices
from curbcast.models.trip.deepreta import LinearAttention, select_frequent_keys, select_slot_minutes
from curbcast.models.trip.geohashes import GeohashIndexer, build_geohash_vocabulary, encode_geohashes
from curbcast.models.trip.losses import compute_asymmetric_huber_loss

JUTLAND = (57.64911, 10.40744)
LEON = (42.605, -5.603)
GEOHASH_ALPHABET = b"0123456789bcdefghjkmnpqrstuvwxyz"


def compute_bisection_bits(value, limit):
    low = -limit
    high = limit
    while True:
        middle = (low + high) / 2
        if value >= middle:
            low = middle
            yield "1"
        else:
            high = middle
            yield "0"


def compute_reference_geohash(lat, lng):
    pairs = zip(compute_bisection_bits(lng, 180), compute_bisection_bits(lat, 90), strict=True)
    bits = islice(chain.from_iterable(pairs), 35)
    return bytes(GEOHASH_ALPHABET[int("".join(group), 2)] for group in batched(bits, 5, strict=True))


def build_feature_rows(origin, dest, row_count):
    x = np.zeros((row_count, len(FEATURE_NAMES)))
    x[:, get_column_indices(COORDINATES)] = (*origin, *dest)
    return x


def test_geohashes_equal_reference_implementation():
    random_points = np.random.default_rng(0).uniform(-1, 1, (300, 2)) * (90, 180)
    points = np.array([JUTLAND, (90, 180), (-90, -180), *random_points])
    actual = encode_geohashes(*points.T).tolist()
    assert actual[0] == b"u4pruyd"
    assert actual == [compute_reference_geohash(*point) for point in points]


def test_endpoints_and_pair_are_hashed_at_four_lengths_with_each_seed():
    origin = compute_reference_geohash(*JUTLAND)
    dest = compute_reference_geohash(*LEON)
    lengths = (4, 5, 6, 7)
    keys = [
        *(b"o" + origin[:length] for length in lengths),
        *(b"d" + dest[:length] for length in lengths),
        *(b"p" + origin[:length] + dest[:length] for length in lengths),
    ]
    expected = [[mmh3.hash(key, seed, signed=False) % 1000 for seed in range(3)] for key in keys]
    x = build_feature_rows(JUTLAND, LEON, row_count=2)
    assert GeohashIndexer(size=1000, seeds=3).compute_embedding_indices(x).tolist() == [expected] * 2


def test_exact_indexing_maps_known_keys_to_distinct_indices_and_unknown_keys_to_zero():
    x = build_feature_rows(JUTLAND, LEON, row_count=2)
    indexer = GeohashIndexer(size=13, seeds=1, vocabulary=build_geohash_vocabulary(x, max_size=100))
    assert sorted(indexer.compute_embedding_indices(x)[0, :, 0]) == list(range(1, 13))
    assert not indexer.compute_embedding_indices(build_feature_rows(LEON, JUTLAND, row_count=1)).any()


def test_linear_attention_equals_quadratic_form():
    torch.manual_seed(0)
    attention = LinearAttention(width=8, attention_size=4)
    features = torch.randn(3, 10, 8)
    weights = (elu(attention.query(features)) + 1) @ (elu(attention.key(features)) + 1).transpose(1, 2)
    expected = features + weights / weights.sum(2, keepdim=True) @ attention.value(features)
    assert torch.allclose(attention(features), expected, atol=1e-5)


def test_omega_weights_overestimates():
    loss = compute_asymmetric_huber_loss(torch.tensor([104.0, 96, 130, 70]), torch.tensor(100.0), delta=10, omega=0.8)
    assert loss.tolist() == pytest.approx([0.8 * 8, 0.2 * 8, 0.8 * 250, 0.2 * 250])


@pytest.mark.parametrize(("row_count", "expected"), [(200, 60), (50_000, 60), (150_000, 15), (500_000, 5), (3e6, 1)])
def test_time_slots_shrink_with_more_trips(row_count, expected):
    assert select_slot_minutes(row_count) == expected


def test_only_keys_with_frequent_values_are_selected():
    values = torch.arange(1000)
    cells = torch.stack([values % 1, values % 20, values % 100, values], 1).unsqueeze(2)
    assert select_frequent_keys(cells).tolist() == [0, 1]
    assert select_frequent_keys(cells[:, 2:]).tolist() == [0]


@pytest.mark.parametrize(("is_smooth", "expected_count"), [(False, 1), (True, 32)])
def test_gradient_of_one_bucket_reaches_others_only_in_a_smooth_table(is_smooth, expected_count):
    layer = BucketEmbedding(torch.arange(320.0)[:, None], size=2, is_smooth=is_smooth).eval()
    with torch.no_grad():
        before = layer(torch.arange(5.0, 320, 10)[:, None])
    layer(torch.tensor([[105.0]])).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    is_changed = ~torch.isclose(layer(torch.arange(5.0, 320, 10)[:, None]), before)
    assert is_changed.any(2).sum() == expected_count
