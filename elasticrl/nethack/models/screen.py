"""The part of the terminal that a model sees, as tiles and as pixels."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.contract import Tensors
from elasticrl.nethack import glyphs
from elasticrl.nethack.config import NetHackConfig

logger = logging.getLogger(__name__)

#: The tile of cells beyond the terminal's edge: black in any atlas, since colour 0 is.
BLANK = ord(" ") * glyphs.COLOURS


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
        """Each visible cell's place in the flattened atlas: int16 `[T * B, rows, columns]`."""
        if self._atlas_problem:
            raise UserError(self._atlas_problem)
        chars, colors = (inputs[key].flatten(0, 1).short() for key in ("tty_chars", "tty_colors"))
        if not self.legacy_reverse_video:
            colors = colors & (glyphs.COLOURS - 1)
        tiles = colors.add(chars, alpha=glyphs.COLOURS)
        tiles.clamp_(0, glyphs.CHARACTERS * glyphs.COLOURS - 1)
        if not self.crop:
            return tiles
        before, after = self.crop // 2, (self.crop - 1) // 2
        padded = functional.pad(tiles, (before, after, before, after), value=BLANK)
        crops = padded.unfold(1, self.crop, 1).unfold(2, self.crop, 1)
        row, column = inputs["tty_cursor"].flatten(0, 1).long().unbind(1)
        frame = torch.arange(len(tiles), device=tiles.device)
        return crops[frame, row.clamp(0, glyphs.ROWS - 1), column.clamp(0, glyphs.COLUMNS - 1)]

    def image(self, inputs: Tensors) -> Tensor:
        """uint8 `[T * B, 3, height, width]`: the inputs' `screen_image`, or else the crop drawn."""
        if "screen_image" in inputs:
            return inputs["screen_image"].flatten(0, 1)
        tiles = self.tiles(inputs)
        cells = self.atlas.flatten(0, 1).index_select(0, tiles.flatten().int())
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
