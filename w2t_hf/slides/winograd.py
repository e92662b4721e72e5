"""A 3x3 convolution as Winograd's F(4x4, 3x3): a quarter of the multiplications, all in large matrix products."""

import torch
from torch import nn

TILE = 4
SPAN = TILE + 2
# Small, balanced points keep float32 error near that of a direct convolution.
_POINTS = (0, 1, -1, 0.5, -2)


def _evaluation(terms: int) -> torch.Tensor:
    """Takes a polynomial with `terms` coefficients, on each of two axes, to its values at the points and infinity."""
    powers = torch.vander(torch.tensor(_POINTS, dtype=torch.float64), terms, increasing=True)
    matrix = torch.cat([powers, torch.eye(terms, dtype=torch.float64)[-1:]])
    return torch.kron(matrix, matrix)


class WinogradConvRelu(nn.Module):
    """Stands for `relu(conv(x))`, where `conv` has a bias, stride 1 and padding 1. For the CPU only."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.bias = conv.bias
        filters = conv.weight.double().flatten(2).permute(2, 1, 0)
        self.filters = torch.tensordot(_evaluation(3), filters, dims=1).float().contiguous()
        self.spread = _evaluation(SPAN).inverse().T.float().contiguous()
        self.gather = _evaluation(TILE).T.float().contiguous()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, channels, height, width = x.shape
        rows, columns = -(-height // TILE), -(-width // TILE)
        x = nn.functional.pad(x.permute(0, 2, 3, 1), (0, 0, 1, columns * TILE - width + 1, 1, rows * TILE - height + 1))
        tiles = x.unfold(1, SPAN, TILE).unfold(2, SPAN, TILE).permute(4, 5, 0, 1, 2, 3).reshape(SPAN**2, -1)
        products = (self.spread @ tiles).view(SPAN**2, -1, channels) @ self.filters
        tiles = (self.gather @ products.flatten(1)).view(TILE, TILE, batch, rows, columns, -1)
        y = tiles.permute(2, 3, 0, 4, 1, 5).reshape(batch, rows * TILE, columns * TILE, -1)
        return (y[:, :height, :width] + self.bias).relu_().permute(0, 3, 1, 2)
