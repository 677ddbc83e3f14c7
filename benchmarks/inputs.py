"""Seeded inputs: the same values on every run and device, whatever the global random state."""

import torch


class Inputs:
    def __init__(self, dtype: str, device: torch.device) -> None:
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.normal_(mean, std, generator=self._generator).to(self._device, self._dtype)

    def gain(self, width: int) -> torch.Tensor:
        """A norm's weight: near 1, yet far enough from it that ignoring it fails the check."""
        return self.normal(width, mean=1.0, std=0.2)

    def matrix(self, outputs: int, inputs: int) -> torch.Tensor:
        """A linear layer's weight, scaled so that activations stay near unit size."""
        return self.normal(outputs, inputs, std=inputs**-0.5)

    def labels(self, count: int, classes: int) -> torch.Tensor:
        labels = torch.randint(classes, (count,), generator=self._generator, device="cpu")
        return labels.to(self._device)


def rotated(first: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """New values for a model's inputs, which are valid even if they are token ids."""
    return first.flatten().roll(1).view(first.shape), *others
