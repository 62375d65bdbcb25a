"""The three views of a frame: its message line, its status lines and its screen."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def with_elu(*layers: nn.Module) -> nn.Sequential:
    """The layers, each followed by an ELU."""
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ELU())))


class TopLineEncoder(nn.Module):
    """The message line's bytes, `[N, 80]`, to `[N, 128]`."""

    def __init__(self) -> None:
        super().__init__()
        self.msg_fwd = with_elu(nn.Linear(80 * 256, 128), nn.Linear(128, 128))

    def forward(self, line: Tensor) -> Tensor:
        return self.msg_fwd(functional.one_hot(line.long(), 256).flatten(1).float())


class BottomLinesEncoder(nn.Module):
    """The two status lines' bytes, `[N, 160]`, to `[N, 128]`."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_net = with_elu(nn.Conv1d(2, 32, 8, stride=4), nn.Conv1d(32, 64, 4))
        self.fwd_net = with_elu(nn.Linear(64 * 36, 128), nn.Linear(128, 128))

    def forward(self, lines: Tensor) -> Tensor:
        codes = lines.float()
        digits = (codes - 47) / 10 * ((codes >= 45) & (codes <= 57))
        return self.fwd_net(self.conv_net(torch.stack([(codes - 32) / 96, digits], 1)).flatten(1))


class ScreenEncoder(nn.Module):
    """An image, uint8 `[N, 3, height, width]`, to `[N, 512]`."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        layers = [(3, 32, 8, 6), (32, 64, 4, 2), (64, 128, 3, 2), (128, 128, 3, 1)]
        for *_, kernel, stride in layers:
            height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.conv_head = with_elu(*(nn.Conv2d(*layer) for layer in layers))
        self.fc_head = with_elu(nn.Linear(128 * height * width, 512))

    def forward(self, image: Tensor) -> Tensor:
        return self.fc_head(self.conv_head(image / 255).flatten(1))
