"""Rewrites of timm's ResNets and ViTs that give the same features for less work. Other networks pass unchanged."""

from copy import deepcopy
from typing import Any

import torch
from timm.layers import Attention
from timm.models.resnet import BasicBlock, Bottleneck
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from w2t_hf.slides.int8 import Int8Conv
from w2t_hf.slides.winograd import WinogradConvRelu

# With fewer channels, Winograd's transforms cost what it saves. With more, its filters outgrow the cache.
WINOGRAD_CHANNELS = range(128, 257)
# Narrower blocks come first, where a few channels dwarf the rest. Their 1x1 convolutions stay in float32.
INT8_WIDTH = 128
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def speed_up(network: nn.Module, *, cls_only: bool, on_cpu: bool) -> nn.Module:
    """Rewrite `network`, for inference only. `cls_only` says that no token but the first is read from a ViT."""
    network = network.to(memory_format=torch.channels_last)
    fuse = on_cpu and HAS_ONEDNN
    for name, module in list(network.named_modules()):
        if _is_plain_residual(module):
            network.set_submodule(name, _Residual(module, fuse))
        elif type(module) is VisionTransformer and _reads_cls_only(module, cls_only):
            module.blocks[-1] = ClsBlock(module.blocks[-1])
    return network


def int8_copy(network: nn.Module) -> nn.Module | None:
    """Of a plain ResNet, for the CPU. In 8 bits, a ViT's features drift too far, so it gets 16."""
    names = [name for name, module in network.named_modules() if _is_plain_residual(module)]
    if not (names and HAS_ONEDNN):
        return None
    network = deepcopy(network).to(memory_format=torch.channels_last)
    for name in names:
        network.set_submodule(name, _Residual(network.get_submodule(name), fuse=True, int8=True))
    return network


def _is_plain_residual(block: nn.Module) -> bool:
    plain = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential)
    return type(block) in (BasicBlock, Bottleneck) and all(type(part) in plain for part in list(block.modules())[1:])


def is_plain_attention(attention: nn.Module) -> bool:
    parts = {name for name, part in attention.named_children() if type(part) not in (nn.Identity, nn.Dropout)}
    return type(attention) is Attention and parts == {"qkv", "proj"}


def _reads_cls_only(model: VisionTransformer, cls_only: bool) -> bool:
    last = model.blocks[-1]
    if model.cls_token is None or type(last) is not Block or not is_plain_attention(last.attn):
        return False
    return model.global_pool in (("token", "") if cls_only else ("token",))


class _Conv(nn.Module):
    """A convolution, then perhaps a residual sum and ReLU. Fused, oneDNN does all in one pass, on packed weights."""

    def __init__(self, conv: nn.Conv2d, fuse: bool, *, relu: bool = True) -> None:
        super().__init__()
        self.conv, self.fuse, self.relu = conv, fuse, relu
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.packed: torch.Tensor | None = None

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if not self.fuse:
            x = self.conv(x) if residual is None else self.conv(x).add_(residual)
            return x.relu_() if self.relu else x
        if self.packed is None:  # The best layout depends on the input's size.
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        layer = (self.packed, self.conv.bias, *self.geometry)
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *layer, "relu" if self.relu else "none", [], "")
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, x, *layer, "add", None, "relu", [], None)


class _Residual(nn.Module):
    """A ResNet block with its batch norms folded into its convolutions. It may overwrite its input."""

    def __init__(self, block: nn.Module, fuse: bool, *, int8: bool = False) -> None:
        super().__init__()
        parts: dict[str, Any] = dict(block.named_children())
        *inner, last = (fuse_conv_bn_eval(parts[f"conv{n}"], parts[f"bn{n}"]) for n in "123" if f"conv{n}" in parts)

        def layer(conv: nn.Conv2d, *, relu: bool = True) -> nn.Module:
            is_paired = conv.groups == 1 and conv.in_channels % 2 == 0
            if int8 and is_paired and (last.in_channels >= INT8_WIDTH or conv.kernel_size != (1, 1)):
                return Int8Conv(conv, relu=relu)
            if fuse and conv in inner and _suits_winograd(conv):
                return WinogradConvRelu(conv)
            return _Conv(conv, fuse, relu=relu)

        self.inner, self.last = nn.Sequential(*map(layer, inner)), layer(last)
        self.shortcut: nn.Module = nn.Identity()
        if "downsample" in parts:
            *_, conv, norm = parts["downsample"].children()
            self.shortcut = layer(fuse_conv_bn_eval(conv, norm), relu=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.inner(x), self.shortcut(x))


def _suits_winograd(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups)
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.in_channels in WINOGRAD_CHANNELS


class ClsBlock(nn.Module):
    """A ViT's last block for the first token alone. With one query, no token needs its key or value worked out."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        block, attention = self.block, self.block.attn
        normed, heads = block.norm1(tokens), attention.num_heads
        _, to_keys, to_values = attention.qkv.weight.unflatten(0, (3, heads, -1))
        query = attention.qkv(normed[:, 0]).unflatten(1, (3, heads, -1))[:, 0] * attention.scale
        # The keys' bias adds the same to every score, and the weights on the values' bias sum to one.
        weights = (torch.einsum("bhk,hkd->bhd", query, to_keys) @ normed.mT).softmax(-1)
        mixed = torch.einsum("bhd,hkd->bhk", weights @ normed, to_values).flatten(1)
        if attention.qkv.bias is not None:
            mixed = mixed + attention.qkv.bias.chunk(3)[2]
        first = tokens[:, :1] + block.ls1(attention.proj(mixed[:, None]))
        return first + block.ls2(block.mlp(block.norm2(first)))
