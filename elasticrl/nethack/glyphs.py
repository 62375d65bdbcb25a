"""The terminal as pixels: the shipped glyph sheet, and the atlas of tiles that models see."""

from importlib import resources

import numpy as np

from elasticrl.errors import UserError

GLYPH_SHEET = "glyphs_v1.npz"
ROWS, COLUMNS = 24, 80
CHARACTERS, COLOURS = 256, 16

# hihack's palette, in which ordinary text (7) is darker than bold black (8).
_PALETTE = np.frombuffer(
    bytes.fromhex(
        "000000 800000 008000 808000 000080 800080 008080 808080"
        "C0C0C0 FF0000 00FF00 FFFF00 0000FF FF00FF 00FFFF FFFFFF"
    ),
    np.uint8,
).reshape(COLOURS, 3)


def _coverage() -> np.ndarray:
    """How much of each pixel each character covers: int64 `[256, height, width]`, up to 255."""
    with (resources.files(__package__) / GLYPH_SHEET).open("rb") as file:
        return np.load(file)["coverage"].astype(np.int64)


def builtin_atlas(pixel_size: int) -> np.ndarray:
    """Tiles, uint8 `[256, 16, 3, p, p]`. Integer arithmetic makes them the same everywhere."""
    coverage = _coverage()
    _, height, width = coverage.shape

    def overlaps(size: int) -> np.ndarray:
        return np.eye(size, dtype=np.int64).repeat(pixel_size, 0).reshape(-1, size, size).sum(1)

    tiles = overlaps(height) @ coverage @ overlaps(width).T
    atlas = tiles[:, None, None] * _PALETTE[:, :, None, None] // (255 * height * width)
    return atlas.astype(np.uint8)


def read_atlas(path: str, pixel_size: int) -> np.ndarray:
    """The atlas that `numpy.save` wrote to `path`."""
    shape = (CHARACTERS, COLOURS, 3, pixel_size, pixel_size)
    cure = f"It must be a .npy file that holds a uint8 array of shape {shape}."
    try:
        atlas = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read atlas_path '{path}' ({error}). {cure}") from error
    if atlas.shape != shape or atlas.dtype != np.uint8:
        raise UserError(f"atlas_path '{path}' holds {atlas.dtype} {atlas.shape}. {cure}")
    return np.array(atlas, order="C")


def draw_terminal(chars: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """A picture for people, uint8 `[height, width, 3]`, of one terminal `[rows, columns]`."""
    coverage = _coverage()[chars]
    coverage = np.where(colors[..., None, None] >= COLOURS, 255 - coverage, coverage)
    ink = _PALETTE[colors % COLOURS] * 0.75 + 63  # Lifted, or dark blue is unreadable on black.
    cells = (coverage[..., None] * ink[:, :, None, None] / 255).astype(np.uint8)
    rows, columns, height, width, _ = cells.shape
    return cells.swapaxes(1, 2).reshape(rows * height, columns * width, 3)
