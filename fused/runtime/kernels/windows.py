"""What convolutions and poolings share: a window that slides over (height, width)."""

from collections.abc import Sequence

Pair = Sequence[int]


def positions(extent: Pair, size: Pair, step: Pair, dilation: Pair) -> list[int]:
    """How often the window fits along each axis."""
    axes = zip(extent, size, step, dilation, strict=True)
    return [(room - gap * (taps - 1) - 1) // stride + 1 for room, taps, stride, gap in axes]


def window_fields(
    shape: Sequence[int], result: Pair, size: Pair, step: Pair, dilation: Pair
) -> dict[str, int]:
    """`shape` is the input's (images, height, width, channels)."""
    fields = dict(zip(("images", "height", "width", "channels"), shape, strict=True))
    fields |= zip(("out_height", "out_width"), result, strict=True)
    for name, pair in {"size": size, "step": step, "dilation": dilation}.items():
        fields |= zip((f"{name}_y", f"{name}_x"), pair, strict=True)
    return fields
