"""Scores of predicted CVRs. `scores` and `ranking` are plain NumPy; `metric` is torchmetrics."""
