"""Draw the glyph sheet from which NetHack's tiles are made.

    python tools/make_atlas.py /usr/share/fonts/truetype/hack/Hack-Regular.ttf glyphs_v2.npz

Needs Pillow and Hack Regular 3.003 (Debian: fonts-hack-ttf). Antialiasing differs between builds
of FreeType, so the sheet is shipped, not drawn at run time, and a new one takes a new version.
"""

import argparse

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, FONT_SIZE, BASELINE = 8, 16, 13, 12


def draw_glyph(character: str, font: ImageFont.FreeTypeFont) -> np.ndarray:
    """How much of each pixel the character covers, from 0 to 255."""
    cell = Image.new("L", (WIDTH, HEIGHT))
    if character.isprintable():
        ImageDraw.Draw(cell).text((0, BASELINE), character, fill=255, font=font, anchor="ls")
    return np.asarray(cell)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the glyph sheet for NetHack's tiles.")
    parser.add_argument("font", help="path to Hack-Regular.ttf")
    parser.add_argument("output", help="the .npz file to write")
    arguments = parser.parse_args()
    font = ImageFont.truetype(arguments.font, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
    coverage = np.stack([draw_glyph(chr(code), font) for code in range(256)])
    np.savez_compressed(arguments.output, coverage=coverage)


if __name__ == "__main__":
    main()
