"""A convolution in 8-bit integers, which oneDNN runs twice as fast as float32, or more."""

import cv2
import torch
from torch import Tensor, nn


class Int8Conv(nn.Module):
    """Stands for `conv`, then perhaps a residual sum and ReLU, on input with no negative value.

    Each batch sets its own scale, so nothing is calibrated and nothing is clipped.
    """

    def __init__(self, conv: nn.Conv2d, *, relu: bool = True) -> None:
        super().__init__()
        # Without VNNI, the products of two neighbouring channels are added in 16 bits, which must not overflow.
        reach = torch.cat([conv.weight, conv.weight.unflatten(1, (-1, 2)).sum(2)], dim=1).abs().amax((1, 2, 3))
        self.steps = reach.clamp(min=1e-12) / 127
        self.integers = (conv.weight / self.steps[:, None, None, None]).round().to(torch.int8).contiguous()
        self.zeros, self.bias, self.relu = torch.zeros(len(reach), dtype=torch.long), conv.bias, relu
        self.geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.packed: Tensor | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.packed is None:  # The best layout depends on the input's size.
            self.packed = torch.ops.onednn.qconv_prepack(self.integers, self.steps, 1.0, 0, *self.geometry, x.shape)
        rows = x.permute(0, 2, 3, 1).reshape(len(x), -1)
        step = max(float(rows.max()), 1e-12) / 255
        # OpenCV scales, rounds and casts in one pass, where torch takes three.
        levels = torch.from_numpy(cv2.convertScaleAbs(rows.numpy(), alpha=1 / step))
        levels = levels.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        inputs = (levels, step, 0, self.packed, self.steps, self.zeros)
        layer = (self.bias, *self.geometry, 1.0, 0, torch.float32)
        if residual is None:
            return torch.ops.onednn.qconv_pointwise(*inputs, *layer, "relu" if self.relu else "none", [], "")
        return torch.ops.onednn.qconv2d_pointwise.binary(*inputs, residual, *layer, 1.0, 0, "sum", None, "relu", [], "")
