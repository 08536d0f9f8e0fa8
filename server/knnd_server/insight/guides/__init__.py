"""Fits the guides of `features/guides`: `boosting` and `regression` for each fold, in `fitting`."""
