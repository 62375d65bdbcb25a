"""The part of the terminal that a model sees, as tiles and as pixels."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.contract import Tensors
from elasticrl.models.fast.native import loops
from elasticrl.models.fast.paths import PlainPath
from elasticrl.nethack import glyphs
from elasticrl.nethack.model_config import ScreenModelConfig

logger = logging.getLogger(__name__)


def _crop_plainly(grids: Tensor, centres: Tensor, side: int, fill: int, path: PlainPath) -> Tensor:
    """Each grid's square around the given cell. What lies outside the grid is `fill`."""
    count, rows, columns = grids.shape
    half, device = side // 2, grids.device
    # A square that lies further out than this is as blank as one that lies just so far.
    furthest = path.once(
        (rows, columns, side),
        lambda: torch.arange(2, device=device) * (columns - rows) + rows + half,
    )
    frames = path.once(("frames", count), lambda: torch.arange(count, device=device))
    bordered = functional.pad(grids, (half, side, half, side), value=fill)
    row, column = torch.minimum(centres, furthest).unbind(1)
    return bordered.unfold(1, side, 1).unfold(2, side, 1)[frames, row, column]


def _as_bytes(values: Tensor) -> Tensor:
    return values.view(torch.uint8) if values.dtype == torch.int8 else values.byte()


def _crop_compiled(grids: Tensor, fill: int, corners: Tensor, side: int) -> Tensor:
    squares = grids.new_empty(len(grids), side, side)
    loops().crop(grids.numpy(), corners.numpy(), fill, squares.numpy())
    return squares


class Screen(nn.Module):
    """Crops the terminal around the cursor and draws it. The atlas is saved with the weights."""

    atlas: Tensor

    def __init__(self, config: ScreenModelConfig) -> None:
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

    def tiles(self, inputs: Tensors, path: PlainPath | None = None) -> Tensor:
        """Each visible cell's place in the flattened atlas: int32 `[T * B, rows, columns]`."""
        if self._atlas_problem:
            raise UserError(self._atlas_problem)
        chars, colors = (
            _as_bytes(inputs[key].flatten(0, 1)) for key in ("tty_chars", "tty_colors")
        )
        if not self.crop:
            return self._places(chars, colors)
        # Beyond the edge lie blanks, which are black in any atlas since colour 0 is.
        cursors, blank = inputs["tty_cursor"].flatten(0, 1), ord(" ")
        if chars.is_cpu and not torch.compiler.is_compiling() and loops():
            corners = cursors.long() - self.crop // 2
            cut = (
                _crop_compiled(*pair, corners, self.crop) for pair in ((chars, blank), (colors, 0))
            )
            return self._places(*cut)
        whole = self._places(chars, colors)
        return _crop_plainly(whole, cursors, self.crop, blank * glyphs.COLOURS, path or PlainPath())

    def image(self, inputs: Tensors, path: PlainPath | None = None) -> Tensor:
        """uint8 `[T * B, 3, height, width]`: the inputs' `screen_image`, or else the crop drawn."""
        if "screen_image" in inputs:
            return inputs["screen_image"].flatten(0, 1)
        tiles = self.tiles(inputs, path)
        cells = self.atlas.flatten(0, 1).index_select(0, tiles.flatten())
        return (
            cells.unflatten(0, tiles.shape).permute(0, 3, 1, 4, 2, 5).reshape(-1, 3, *self.pixels)
        )

    def _places(self, chars: Tensor, colors: Tensor) -> Tensor:
        if not self.legacy_reverse_video:
            colors = colors & (glyphs.COLOURS - 1)
        tiles = torch.add(colors, chars.int(), alpha=glyphs.COLOURS)
        return tiles.clamp_(max=glyphs.CHARACTERS * glyphs.COLOURS - 1)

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
