"""A one-line explanation of each measure in the backtest report, with its direction."""

# By the name of a table's column.
MEASURE_DESCRIPTIONS = {
    "n": "the number of values that the row's figures cover.",
    "MAE": "the mean absolute error. Lower is better.",
    "RMSE": "the root mean squared error, which weighs large errors more. Lower is better.",
    "RMSE of the four-week mean": "that of the mean at the same time in the last four weeks. RMSE should be lower.",
    "MAPE %": "the mean absolute error as a percentage of each true value. Lower is better.",
    "mean": "the mean of the absolute values. Lower is better.",
    "p50": "half of the absolute values are below this. Lower is better.",
    "p95": "95% of the absolute values are below this. Lower is better.",
    "bias": "the mean of the prediction minus the true value. Closer to 0 is better; a negative one is too early.",
    "model's MAE there": "the model's MAE on only the rows that this baseline covers. Lower is better.",
    "coverage %": "the share of the true values inside the prediction interval. Closer to 80 is better.",
    "ended later %": "the share of the true values above the interval. Closer to 10 is better.",
    "ended sooner %": "the share of the true values below the interval. Closer to 10 is better.",
    "mean width": "the mean length of the prediction interval. At equal coverage, lower is better.",
    "over a minute %": "the share of the updates that move the arrival time by more than a minute. Lower is steadier.",
    "Brier": "the mean squared difference between the late probability and the outcome, 0 or 1. Lower is better.",
    "base rate's Brier": "the Brier score of always predicting the share of late outcomes. Brier should be lower.",
    "predicted late %": "the mean late probability. Closer to the share of late outcomes is better.",
    "late %": "the share of the predictions whose deadline was missed: the base rate.",
    "calibration error %": "the mean distance of the reliability curve from perfect calibration. Lower is better.",
    "BNR": (
        "the balanced normalized reward: the mean reward of the predicted level, with easy and limited parking weighted"
        " equally. By default a right level earns 1, medium 0 and a wrong one -3. Higher is better, unlike an error."
    ),
    "medium": "the share of the predictions that commit to neither easy nor limited. At equal BNR, lower is better.",
}
