"""DrQ's random shift: each image moves by whole pixels, and its edge fills the gap."""

import torch
from torch import Tensor

from elasticrl.hardware.devices import upload


def random_shift(images: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """`images` are `[N, K, H, W, C]`. The K frames of a stack move together."""
    offsets = torch.randint(-most, most + 1, (len(images), 2), generator=generator)
    return shift(images, upload(offsets.numpy(), images.device), most)


def shift(images: Tensor, offsets: Tensor, most: int) -> Tensor:
    """Pixel (y, x) of a result is pixel (y, x) + `offsets[n]` of its image, or the nearest.

    Once the sides are padded, each row of the result is one run of bytes, so a single gather of
    rows does it all, with no arithmetic on pixels.
    """
    count, stack, height, width, channels = images.shape
    left = images[..., :1, :].expand(-1, -1, -1, most, -1)
    right = images[..., -1:, :].expand(-1, -1, -1, most, -1)
    padded = torch.cat([left.flatten(3), images.flatten(3), right.flatten(3)], 3)
    every_run = padded.view(-1).unfold(0, width * channels, channels)

    frames = torch.arange(count * stack, device=images.device).view(count, stack, 1)
    down, across = offsets.view(count, 1, 1, 2).unbind(-1)
    rows = (torch.arange(height, device=images.device) + down).clamp_(0, height - 1)
    starts = (frames * height + rows) * (width + 2 * most) + across + most
    if images.is_cpu:  # NumPy copies whole runs, where torch copies byte by byte
        return torch.from_numpy(every_run.numpy()[starts.numpy()]).view(images.shape)
    return every_run[starts].view(images.shape)


def plain_shift(images: Tensor, offsets: Tensor, most: int) -> Tensor:
    """The same, as the paper puts it: pad all round, then crop."""
    _, _, height, width, _ = images.shape
    shifted = []
    for stack, (top, left) in zip(images, (offsets + most).tolist(), strict=True):
        padded = torch.nn.functional.pad(stack.movedim(-1, 1).float(), [most] * 4, "replicate")
        shifted.append(padded[..., top : top + height, left : left + width].movedim(1, -1))
    return torch.stack(shifted).to(images.dtype)
