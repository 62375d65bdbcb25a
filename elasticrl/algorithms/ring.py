"""What a replay is made of: a ring of frames, each stored once and linked to its episode's."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from elasticrl.envs import StepResult
from elasticrl.errors import RunError, UserError
from elasticrl.hardware.machine import gibibytes, memory_limit

Arrays = dict[str, np.ndarray]
#: The shape and type of each of a frame's observations, and of its `prev_action` and `reward`.
Layout = Mapping[str, tuple[tuple[int, ...], np.dtype]]

#: In place of a frame's number: there is no such frame.
NONE = -1
#: In place of a frame's predecessor: the frame itself is not to be used.
UNUSABLE = -2
#: A frame's own number, its two links, and its `terminal` flag.
BYTES_OF_LINKS = 25
MOST_DRAWS = 1000


class Transitions(NamedTuple):
    """A window is `[N, history, ...]` for each key, oldest first: see `Ring.windows`."""

    window: Arrays
    action: np.ndarray
    #: The discounted sum of the rewards from `window` to `next_window`.
    reward: np.ndarray
    #: The weight of the value of `next_window`: 0 after a terminal state.
    discount: np.ndarray
    next_window: Arrays


class Segment(NamedTuple):
    """Consecutive frames, as they are stored."""

    #: The first one's number.
    start: int
    frames: Arrays
    previous: np.ndarray
    terminal: np.ndarray


def frame_bytes(layout: Layout) -> int:
    sizes = (int(np.prod(shape)) * dtype.itemsize for shape, dtype in layout.values())
    return sum(sizes) + BYTES_OF_LINKS


def require_memory(size: int, cure: str) -> None:
    if size > memory_limit():
        raise UserError(
            f"A full replay would take {gibibytes(size)}, and there is "
            f"{gibibytes(memory_limit())} of memory. Lower {cure}."
        )


class Ring:
    """Frames are numbered as they arrive, and frame n is kept at n modulo the capacity.

    A frame has an observation, and the action and the reward that led to it, which are 0 on an
    episode's first. Episodes under way are sampled too, so they may be of any length.
    """

    def __init__(self, layout: Layout, capacity: int, num_envs: int = 0) -> None:
        self.layout = layout
        self.capacity = capacity
        #: The number that the next frame will get.
        self.end = 0
        #: How many of the frames have a successor.
        self.num_transitions = 0
        self._frames = {
            key: np.zeros((capacity, *shape), dtype) for key, (shape, dtype) in layout.items()
        }
        self._number, self._previous, self._next = np.full((3, capacity), NONE)
        self._terminal = np.zeros(capacity, bool)
        self._latest = np.full(num_envs, NONE)  # of each environment's episode
        self._first_loaded: int | None = None

    @property
    def start(self) -> int:
        """The number of the oldest frame that may be held."""
        return max(self._first_loaded or 0, self.end - self.capacity)

    def add(self, result: StepResult, prev_action: np.ndarray) -> int:
        """Store a step of some environments. Returns how many transitions that made."""
        latest = self._latest[result.env_ids]
        stepped = (latest != NONE) & ~result.interrupted
        led_here = {"prev_action": prev_action, "reward": result.reward}
        if (ended := stepped & result.done).any():
            last = self._rows(result.final_observation | led_here, ended)
            terminal = ~result.truncated[ended]
            for key in last.keys() - led_here.keys():
                last[key][terminal] = 0  # the pool shows no terminal observation
            self._append(last, latest[ended], terminal)

        frames = self._rows(result.observation | led_here, np.arange(len(latest)))
        first = result.done | ~stepped
        for key in led_here:
            frames[key][first] = 0
        previous = np.where(first, NONE, latest)
        self._latest[result.env_ids] = self._append(frames, previous, np.zeros_like(first))
        return int(stepped.sum())

    def segment(self, start: int, stop: int) -> Segment:
        numbers = np.arange(start, stop)
        slots = numbers % self.capacity
        previous = np.where(self._holds(numbers), self._previous[slots], UNUSABLE)
        return Segment(start, self._rows(self._frames, slots), previous, self._terminal[slots])

    def load(self, segment: Segment) -> None:
        """Take segments back, oldest first. Frames that are missing between them stay missing."""
        if self._first_loaded is None:
            self._first_loaded = segment.start
        for offset in range(0, len(segment.previous), self.capacity):
            part = slice(offset, offset + self.capacity)
            self.end = segment.start + offset
            frames = self._rows(segment.frames, part)
            self._append(frames, segment.previous[part], segment.terminal[part])

    def draw(self, count: int, history: int, random: np.random.Generator) -> np.ndarray:
        """Frames, uniformly among those with a successor and with `history` frames to look at."""
        found = np.empty(0, np.int64)
        for _ in range(MOST_DRAWS if self.num_transitions else 0):
            numbers = random.integers(self.start, self.end, count + count // 2 + 8)
            usable = self._next[numbers % self.capacity] != NONE
            usable &= self._holds(self._lineage(numbers, history)).all(1)
            found = np.concatenate([found, numbers[usable]])
            if len(found) >= count:
                return found[:count]
        raise RunError(
            "The replay holds almost no usable step. Raise replay_capacity and replay_memory, "
            "and check that the environment's observations and rewards are finite."
        )

    def are_first(self, numbers: np.ndarray) -> np.ndarray:
        """Of their episodes."""
        return np.asarray(self._previous[numbers % self.capacity] == NONE)

    def windows(self, numbers: np.ndarray, history: Mapping[str, int]) -> Arrays:
        """For each key, its latest `history[key]` values. An episode's first frame repeats."""
        slots = self._lineage(numbers, max(history.values())) % self.capacity
        return {key: self._frames[key].take(slots[:, -n:], 0) for key, n in history.items()}

    def transitions(
        self, numbers: np.ndarray, history: Mapping[str, int], nstep: int, discounting: float
    ) -> Transitions:
        """Of `nstep` steps, or fewer where the episode, or what is known of it, ends sooner."""
        reward = np.zeros(len(numbers), np.float32)
        discount = np.ones(len(numbers), np.float32)
        last = numbers
        for _ in range(nstep):
            following = self._next[last % self.capacity]
            goes_on = following != NONE
            last = np.where(goes_on, following, last)
            reward += goes_on * discount * self._frames["reward"][last % self.capacity]
            discount[goes_on] *= discounting
        discount[self._terminal[last % self.capacity]] = 0
        action = self._frames["prev_action"][self._next[numbers % self.capacity] % self.capacity]
        return Transitions(
            self.windows(numbers, history), action, reward, discount, self.windows(last, history)
        )

    def _rows(self, arrays: Arrays, rows: np.ndarray | slice) -> Arrays:
        return {key: arrays[key][rows] for key in self.layout}

    def _holds(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers >= 0) & (self._number[numbers % self.capacity] == numbers)

    def _lineage(self, numbers: np.ndarray, length: int) -> np.ndarray:
        """`[N, length]`: each frame after its predecessors. Valid only if all of a row are held."""
        lineage = np.empty((len(numbers), length), np.int64)
        lineage[:, -1] = numbers
        for column in reversed(range(length - 1)):
            previous = self._previous[numbers % self.capacity]
            lineage[:, column] = numbers = np.where(previous == NONE, numbers, previous)
        return lineage

    def _append(self, frames: Arrays, previous: np.ndarray, terminal: np.ndarray) -> np.ndarray:
        numbers = np.arange(self.end, self.end + len(previous))
        slots = numbers % self.capacity
        self.end += len(previous)
        usable = previous != UNUSABLE
        for key, stored in self._frames.items():
            stored[slots] = frames[key]
            if stored.dtype.kind == "f":  # one NaN would spoil batches until it was overwritten
                finite = np.isfinite(stored[slots]).reshape(len(slots), -1).all(1)
                stored[slots[~finite]] = 0
                usable &= finite
        self.num_transitions -= int((self._next[slots] != NONE).sum())
        self._number[slots] = np.where(usable, numbers, NONE)
        self._previous[slots], self._next[slots], self._terminal[slots] = previous, NONE, terminal
        linked = usable & self._holds(previous)
        self._next[previous[linked] % self.capacity] = numbers[linked]
        self.num_transitions += int(linked.sum())
        return numbers
