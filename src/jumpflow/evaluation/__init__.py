"""Backtests and cross-validation, always beside simple baselines."""
