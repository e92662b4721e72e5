"""From answers to a report: figures, controls, intervals and pages."""
