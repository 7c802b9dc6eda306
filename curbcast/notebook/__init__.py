"""Training and backtests as functions of frames or paths. The commands `train` and `backtest` call them.

Each function takes the tables (`orders`, `pings`, `trips`, `od_counts`, `reports`, and `sources` by name) as Polars or
pandas frames, paths, or lists of these; `dates` and `bad_rows` as the commands do; and any setting by its name.
"""

from curbcast.notebook.backtesting import BacktestResult, backtest
from curbcast.notebook.training import build_training_rows, train
from curbcast.offline.release import Release

__all__ = ["BacktestResult", "Release", "backtest", "build_training_rows", "train"]
