"""Linear layers whose weights have 4 bits, spelled as plain arithmetic."""

import torch
import torch.nn.functional as F

GROUP = 128


class Int4Linear(torch.nn.Module):
    """Two weights in a byte, and a scale for each group of a row."""

    packed: torch.Tensor
    scale: torch.Tensor

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        groups = weight.float().unflatten(1, (-1, GROUP))
        scale = (groups.abs().amax(-1, keepdim=True) / 7).to(weight.dtype)
        levels = ((groups / scale).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
        self.packed = torch.nn.Parameter(levels[:, ::2] << 4 | levels[:, 1::2], requires_grad=False)
        self.scale = torch.nn.Parameter(scale, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = torch.stack((self.packed >> 4, self.packed & 15), -1).view(len(self.packed), -1, GROUP)
        return F.linear(x, ((levels.to(x.dtype) - 8) * self.scale).flatten(1))


def quantize(module: torch.nn.Module) -> None:
    """Replaces every linear layer that has no bias."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear) and child.bias is None:
            setattr(module, name, Int4Linear(child.weight))
        else:
            quantize(child)
