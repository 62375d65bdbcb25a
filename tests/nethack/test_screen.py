import hashlib

import numpy as np
import pytest
import torch

from elasticrl.errors import UserError
from elasticrl.nethack.glyphs import builtin_atlas
from elasticrl.nethack.model_config import ScreenModelConfig
from elasticrl.nethack.models.screen import Screen
from tests.nethack.play import build, frames


def terminal(cursor):
    rng = np.random.default_rng(0)
    arrays = {
        "tty_chars": rng.integers(256, size=(24, 80), dtype=np.uint8),
        "tty_colors": rng.integers(32, size=(24, 80), dtype=np.int8),
        "tty_cursor": np.array(cursor, np.uint8),
    }
    return arrays, {key: torch.from_numpy(array)[None, None] for key, array in arrays.items()}


def test_the_atlas_never_changes_and_tells_characters_apart():
    atlas = builtin_atlas(6)
    assert hashlib.sha256(atlas.tobytes()).hexdigest()[:16] == "928d9975bce4cd1b"
    assert len({atlas[code, 7].tobytes() for code in range(32, 127)}) == 95
    assert not atlas[32].any() and not atlas[:, 0].any()
    assert not atlas[ord("_"), :, :, :4].any() and not atlas[ord("'"), :, :, 4:].any()
    assert atlas[ord("@"), 9, 0].any() and not atlas[ord("@"), 9, 1:].any()


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("crop", "cursor"),
    [(18, (12, 40)), (18, (0, 0)), (17, (23, 79)), (30, (5, 70)), (18, (30, 255)), (0, (3, 3))],
)
def test_the_crop_matches_drawing_cell_by_cell(crop, cursor, legacy, monkeypatch):
    arrays, inputs = terminal(cursor)
    atlas, rows, columns = builtin_atlas(6), crop or 24, crop or 80
    top, left = (cursor[0] - crop // 2, cursor[1] - crop // 2) if crop else (0, 0)
    expected = np.zeros((3, rows, 6, columns, 6), np.uint8)
    for (row, column), char in np.ndenumerate(arrays["tty_chars"]):
        if 0 <= row - top < rows and 0 <= column - left < columns:
            char, colour = int(char), arrays["tty_colors"][row, column]
            if legacy and colour >= 16:
                char, colour = (char + 1, colour) if char < 255 else (255, 15)
            expected[:, row - top, :, column - left] = atlas[char, colour % 16]
    screen = Screen(ScreenModelConfig(crop_dim=crop, legacy_reverse_video=legacy))
    image = screen.image(inputs)
    assert np.array_equal(image[0], expected.reshape(3, rows * 6, columns * 6))
    monkeypatch.setattr("elasticrl.nethack.models.screen.loops", lambda: None)
    assert torch.equal(screen.image(inputs), image)


def test_a_model_takes_the_image_that_it_is_handed():
    model, inputs = build(), frames()
    image = model.screen.image(inputs).unflatten(0, inputs["done"].shape)
    drawn, handed, dark = (
        model(inputs | extra, model.initial_state(3))[0]["baseline"]
        for extra in ({}, {"screen_image": image}, {"screen_image": 0 * image})
    )
    assert torch.allclose(drawn, handed, atol=1e-6) and not torch.allclose(drawn, dark, atol=1e-6)


def test_the_atlas_travels_with_the_weights(tmp_path, caplog):
    path, custom = tmp_path / "atlas.npy", builtin_atlas(6)[::-1].copy()
    np.save(path, custom)
    config = ScreenModelConfig(atlas_path=str(path))
    trained = Screen(config)
    trained.load_state_dict({})
    path.unlink()
    for screen in (Screen(config), Screen(ScreenModelConfig())):
        screen.load_state_dict(trained.state_dict())
        screen.image(frames())
        assert np.array_equal(screen.atlas, custom)
    assert not caplog.text
    screen.load_state_dict({})
    assert "Scores depend on the atlas" in caplog.text


@pytest.mark.parametrize("content", [None, b"", b"not an array", np.zeros((256, 16, 3, 6, 6))])
def test_a_bad_atlas_file_is_explained(content, tmp_path):
    path = tmp_path / "atlas.npy"
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    screen = Screen(ScreenModelConfig(atlas_path=str(path)))
    for use in (lambda: screen.image(frames()), lambda: screen.load_state_dict({})):
        with pytest.raises(UserError, match=r"atlas_path.*uint8"):
            use()
