"""Training, cross-validation, scoring and the report."""

import os

# oneDNN and PyTorch keep a bfloat16 kernel for each size of bag. On a cohort, their default of 1,024 is gigabytes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "48")
