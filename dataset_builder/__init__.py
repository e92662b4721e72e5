"""Turns questions, clinical tables and reports into a dataset folder."""
