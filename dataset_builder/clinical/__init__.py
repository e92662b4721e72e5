"""Clinical tables, as registries export them or a lab keeps them, read into one record a patient."""

from dataset_builder.clinical.records import ClinicalRecord, read_clinical

__all__ = ["ClinicalRecord", "read_clinical"]
