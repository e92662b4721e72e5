"""The objectives and fits of the multiple-instance and linear baselines."""
