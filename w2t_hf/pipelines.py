"""The slide pipelines."""
