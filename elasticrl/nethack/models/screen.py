"""The part of the terminal that a model sees, as tiles and as pixels."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.contract import Tensors
from elasticrl.models.fast.native import loops
from elasticrl.nethack import glyphs
from elasticrl.nethack.config import NetHackConfig

logger = logging.getLogger(__name__)


def _crop_plainly(grids: Tensor, corners: Tensor, side: int, fill: int) -> Tensor:
    """Each grid's square with the given top left corner. What lies outside the grid is `fill`."""
    rows, columns = (corners[..., None] + torch.arange(1, side + 1, device=grids.device)).unbind(1)
    rows, columns = rows.clamp(0, grids.shape[1] + 1), columns.clamp(0, grids.shape[2] + 1)
    frames = torch.arange(len(grids), device=grids.device)
    bordered = functional.pad(grids, (1, 1, 1, 1), value=fill)
    return bordered[frames[:, None, None], rows[:, :, None], columns[:, None]]


def _crop_compiled(grids: Tensor, corners: Tensor, side: int, fill: int) -> Tensor:
    squares = grids.new_empty(len(grids), side, side)
    loops().crop(grids.numpy(), corners.numpy(), fill, squares.numpy())
    return squares


class Screen(nn.Module):
    """Crops the terminal around the cursor and draws it. The atlas is saved with the weights."""

    atlas: Tensor

    def __init__(self, config: NetHackConfig) -> None:
        super().__init__()
        self.crop = config.crop_dim
        self.cells = (self.crop or glyphs.ROWS, self.crop or glyphs.COLUMNS)
        self.pixels = (self.cells[0] * config.pixel_size, self.cells[1] * config.pixel_size)
        self.legacy_reverse_video = config.legacy_reverse_video
        self._atlas_path = config.atlas_path
        # Saved weights bring their own atlas, so a bad file matters only if none are loaded.
        self._atlas_problem: str | None = None
        atlas = glyphs.builtin_atlas(config.pixel_size)
        if config.atlas_path:
            try:
                atlas = glyphs.read_atlas(config.atlas_path, config.pixel_size)
            except UserError as error:
                self._atlas_problem = str(error)
        self.register_buffer("atlas", torch.from_numpy(atlas))

    def tiles(self, inputs: Tensors) -> Tensor:
        """Each visible cell's place in the flattened atlas: int32 `[T * B, rows, columns]`."""
        if self._atlas_problem:
            raise UserError(self._atlas_problem)
        chars, colors = (inputs[key].flatten(0, 1).byte() for key in ("tty_chars", "tty_colors"))
        if self.crop:
            corners = inputs["tty_cursor"].flatten(0, 1).long() - self.crop // 2
            compiled = chars.is_cpu and not torch.compiler.is_compiling() and loops()
            cut = _crop_compiled if compiled else _crop_plainly
            # Beyond the edge lie blanks, which are black in any atlas since colour 0 is.
            chars, colors = cut(chars, corners, self.crop, 32), cut(colors, corners, self.crop, 0)
        if not self.legacy_reverse_video:
            colors = colors & (glyphs.COLOURS - 1)
        tiles = colors.int().add_(chars.int(), alpha=glyphs.COLOURS)
        return tiles.clamp_(max=glyphs.CHARACTERS * glyphs.COLOURS - 1)

    def image(self, inputs: Tensors) -> Tensor:
        """uint8 `[T * B, 3, height, width]`: the inputs' `screen_image`, or else the crop drawn."""
        if "screen_image" in inputs:
            return inputs["screen_image"].flatten(0, 1)
        tiles = self.tiles(inputs)
        cells = self.atlas.flatten(0, 1).index_select(0, tiles.flatten())
        return (
            cells.unflatten(0, tiles.shape).permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, *self.pixels)
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if prefix + "atlas" in state_dict:
            self._atlas_problem = None
        else:
            if self._atlas_problem:
                raise UserError(self._atlas_problem)
            if not self._atlas_path:
                logger.warning(
                    "These weights hold no glyph atlas, so the built-in one is used. Scores depend "
                    "on the atlas: set atlas_path to the one that they were trained with."
                )
            state_dict[prefix + "atlas"] = self.atlas
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
