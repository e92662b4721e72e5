"""Rewrites of a network that give the same features for less work."""

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


def speed_up(network: nn.Module) -> nn.Module:
    for block in network.modules():
        if type(block) in (BasicBlock, Bottleneck):
            for index in "123":
                if type(getattr(block, f"bn{index}", None)) is nn.BatchNorm2d:
                    conv, norm = block.get_submodule(f"conv{index}"), block.get_submodule(f"bn{index}")
                    block.set_submodule(f"conv{index}", fuse_conv_bn_eval(conv, norm))
                    block.set_submodule(f"bn{index}", nn.Identity())
    return network.to(memory_format=torch.channels_last)
