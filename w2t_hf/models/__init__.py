"""Models and processors. These files travel with a checkpoint, so they import only their siblings and the HF stack."""

from typing import Any

from transformers import AutoConfig, AutoModel, AutoProcessor

from .modeling_captioner import CaptionerModel
from .modeling_mil import MILModel
from .modeling_w2t import W2TModel
from .processing_captioner import CaptionerProcessor
from .processing_mil import MILProcessor
from .processing_w2t import W2TProcessor

_FAMILIES: list[tuple[Any, Any]] = [
    (W2TModel, W2TProcessor),
    (MILModel, MILProcessor),
    (CaptionerModel, CaptionerProcessor),
]
for model_class, processor_class in _FAMILIES:
    config_class = model_class.config_class
    AutoConfig.register(config_class.model_type, config_class)
    AutoModel.register(config_class, model_class)
    AutoProcessor.register(config_class, processor_class)
    # These make `save_pretrained` copy the code, for `trust_remote_code=True`.
    config_class.register_for_auto_class()
    model_class.register_for_auto_class("AutoModel")
    processor_class.register_for_auto_class()
