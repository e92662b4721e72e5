"""Metrics as functions of row weights, for resampling. `training.metrics.modules` offers them to `evaluate`."""
