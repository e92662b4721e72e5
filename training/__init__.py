"""Training, cross-validation, scoring and the report."""
