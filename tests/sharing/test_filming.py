import numpy as np
import pytest

from elasticrl.atari.family import ATARI_SCREEN
from elasticrl.errors import RunError, UserError
from elasticrl.saved import load_agent
from elasticrl.sharing.filming import film
from elasticrl.sharing.stages import open_stage
from tests.sharing.policies import PAINTER, untrained
from tests.sharing.test_video import read_gif


def test_a_film_shows_each_episode_from_its_first_frame_to_its_last(tmp_path):
    made = film(load_agent(untrained(tmp_path, PAINTER)), tmp_path / "a.gif", episodes=2)
    frames, durations = read_gif(tmp_path / "a.gif")
    assert (frames[:, 0, :, 0] == 255).sum(1).tolist() == [0, 1, 2, 3, 4, 5] * 2
    assert sum(durations) == 1000 * made.seconds == 1200
    assert not made.is_cut
    assert len(made.returns) == 2
    assert all(15 <= each <= 20 for each in made.returns)


def test_a_long_episode_is_cut(tmp_path):
    made = film(load_agent(untrained(tmp_path, PAINTER)), tmp_path / "a.gif", most_frames=3)
    assert (made.frames, made.returns, made.is_cut) == (3, [], True)


@pytest.mark.parametrize(
    "settings",
    [
        ("env.vectorized=true", "use_lstm=true"),
        ("env.name=Pendulum-v1", "env.max_episode_steps=4"),
        ("env.name=FrozenLake-v1", "env.max_episode_steps=3"),
        ("env.name=challenge", "model=auto", "env.max_episode_steps=6"),
        ("tasks=[{name:Pendulum-v1},{name:Pendulum-v1,kwargs:{g:1}}]", "env.max_episode_steps=4"),
        ("env.name=dm_control/cartpole_balance", "env.kwargs.size=36", "env.max_episode_steps=3"),
    ],
    ids=["cartpole", "pendulum", "lake", "nethack", "tasks", "suite"],
)
def test_the_filmed_episode_is_the_one_that_is_scored(tmp_path, settings):
    if "dm_control" in settings[0]:
        pytest.importorskip("dm_control")
    agent = load_agent(untrained(tmp_path, *settings))
    made = film(agent, tmp_path / "a.gif", seed=5)
    assert made.returns == pytest.approx(agent.evaluate(1, seed=5))
    frames, _ = read_gif(tmp_path / "a.gif")
    assert len(frames) == made.frames
    assert frames[0].std() > 5, "the picture is blank"


@pytest.mark.slow
def test_the_colour_twin_plays_the_same_atari_game(tmp_path):
    """Sticky actions and random starts must be drawn alike in both."""
    agent = load_agent(untrained(tmp_path, "env.name=ALE/Breakout-v5"))
    agent.config.env.kwargs.update(ATARI_SCREEN, noop_max=30)
    with open_stage(agent) as stage:
        stage.reset(seed=3)
        for action in np.random.default_rng(0).integers(18, size=80):
            observation = stage.step(action)[0]
            np.testing.assert_array_equal(stage.render()[::2, ::2], observation[0])


def test_what_cannot_be_drawn_is_explained(tmp_path):
    blind = load_agent(untrained(tmp_path, "env.name=tests.toys:Counter-v0"))
    with pytest.raises(UserError, match="'rgb_array' is not among its render_modes"):
        film(blind, tmp_path / "a.gif")
    broken = load_agent(untrained(tmp_path, PAINTER, "env.kwargs.broken=true"))
    with pytest.raises(RunError, match="failed to draw itself: ValueError: out of paint"):
        film(broken, tmp_path / "a.gif")
    assert [each.name for each in tmp_path.iterdir()] == ["untrained.tar"]
