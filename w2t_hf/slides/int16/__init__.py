"""Transformers in 16-bit integers, which x86 multiplies faster than float32. Torch has no kernels for them."""

from copy import deepcopy
from typing import Any

from timm.layers import Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from w2t_hf.slides.int16.attention import Int16Attention
from w2t_hf.slides.int16.kernels import COLUMNS
from w2t_hf.slides.int16.linear import Int16Linear
from w2t_hf.slides.speedups import ClsBlock, is_plain_attention


def int16_copy(network: nn.Module) -> nn.Module | None:
    """Of a network made mostly of linear layers. It shares their weights, and rounds them at their first use."""
    in_linears = sum(module.weight.numel() for module in network.modules() if type(module) is nn.Linear)
    if 2 * in_linears < sum(weight.numel() for weight in network.parameters()):
        return None
    network = deepcopy(network, {id(weight): weight for weight in network.parameters()})
    _rewrite(network)
    return network


def _rewrite(module: Any) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, Int16Linear(child))
        elif type(child) is not ClsBlock:
            _rewrite(child)
    blocks: Any = module.blocks if type(module) is VisionTransformer else ()
    for block in blocks:
        is_block = type(block) is Block
        if is_block and is_plain_attention(block.attn) and block.attn.head_dim % COLUMNS == 0:
            block.attn = Int16Attention(block.attn)
    if type(module) is Mlp and type(module.fc1) is Int16Linear and getattr(module.act, "approximate", "") == "none":
        module.fc1.gelu, module.act = True, nn.Identity()
