import numpy as np
import pytest

from curbcast.models.training import target_encoding
from curbcast.models.training.target_encoding import FOLD_COUNT, fit_target_encoding


def test_rare_categories_do_not_leak_their_labels():
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 500, 5000).astype(np.float32)
    residuals = rng.normal(size=len(codes))
    encoding = fit_target_encoding(codes, residuals, rng.integers(0, FOLD_COUNT, len(codes)), np.ones(len(codes), bool))
    is_known = ~np.isnan(encoding.column)
    assert is_known.mean() > 0.9
    assert abs(np.corrcoef(encoding.column[is_known], residuals[is_known])[0, 1]) < 0.05
    in_fold_values = encoding.values[encoding.codes.searchsorted(codes[is_known])]
    assert np.corrcoef(in_fold_values, residuals[is_known])[0, 1] > 0.2


def test_vocabulary_has_the_most_frequent_training_categories(monkeypatch):
    monkeypatch.setattr(target_encoding, "MAX_VOCABULARY_SIZE", 2)
    codes = np.repeat([7, 3, 5, np.nan, 9, 7], [380, 180, 10, 50, 400, 1]).astype(np.float32)
    is_fitted = np.arange(len(codes)) < 620
    folds = np.where(is_fitted, np.arange(len(codes)) % FOLD_COUNT, FOLD_COUNT)
    encoding = fit_target_encoding(codes, np.where(codes == 7, 1.0, -1.0), folds, is_fitted)
    assert encoding.codes.tolist() == [3, 7]
    assert encoding.values.tolist() == pytest.approx([-0.9, 0.95])
    assert (encoding.column[codes == 7] == encoding.values[1]).all()
    assert np.isnan(encoding.column[~np.isin(codes, [3, 7])]).all()
