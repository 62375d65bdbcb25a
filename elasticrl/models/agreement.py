"""Checks that a model acts as it learns, and looks for the cause if it does not."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from elasticrl.models.contract import Model, Policy, Tensors, acting_policy, evaluation_view

FRAMES, LANES = 3, 2
#: As a share of the largest output. A GPU may multiply in less precision.
TOLERANCE, GPU_TOLERANCE, LEAST_DIFFERENCE = 1e-3, 3e-2, 1e-5
COMPARED = ("policy_logits", "baseline")


@torch.no_grad()
def disagreement(model: Model, frame: Tensors) -> str | None:
    """Why acting and learning differ on an unroll made from this frame, `[1, B, ...]`; or None."""
    inputs = _unroll_from(frame)
    with _leaving_no_trace(model):
        acted = _frame_by_frame(model, acting_policy(model), inputs)
        learned = model(inputs, model.initial_state(LANES))[0]
        return None if _agree(acted, learned) else _cause(model, inputs, acted)


def _cause(model: Model, inputs: Tensors, acted: Tensors) -> str:
    evaluating, state = evaluation_view(model), model.initial_state(LANES)
    whole = _by_layer(evaluating, inputs, state)
    again, training = _by_layer(evaluating, inputs, state), _by_layer(model, inputs, state)
    if layer := _first_difference(whole, again):
        return f"{layer} gives other outputs on each call, as if it drew random numbers"
    if layer := _first_difference(whole, training):
        return f"{layer} works differently in training mode, and acting uses evaluation mode"
    if not _agree(_frame_by_frame(model, evaluating, inputs), acted):
        return "for_acting() computes something other than forward() does"
    return (
        "forward() on an unroll differs from forward() on its frames in turn. It must return its "
        "memory in the state, and must mix neither lanes nor later frames into a frame's outputs"
    )


def _unroll_from(frame: Tensors) -> Tensors:
    """Real observations, since made-up ones may be invalid. An episode ends in one lane."""
    done = frame["done"]
    picks = torch.arange(FRAMES * LANES, device=done.device).view(FRAMES, LANES) % done.shape[1]
    return {key: values[0, picks] for key, values in frame.items()} | {
        "done": done.new_tensor([[True, True], [False, False], [True, False]])
    }


def _frame_by_frame(model: Model, policy: Policy, inputs: Tensors) -> Tensors:
    state, steps = model.initial_state(LANES), []
    for t in range(FRAMES):
        outputs, state = policy({key: values[t : t + 1] for key, values in inputs.items()}, state)
        steps.append({key: outputs[key].clone() for key in COMPARED})
    return {key: torch.cat([step[key] for step in steps]) for key in COMPARED}


def _by_layer(model: nn.Module, inputs: Tensors, state: tuple) -> Tensors:
    """Each layer's first output, in the order in which they finish, and then the model's own."""
    seen: Tensors = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in list(model.named_modules())[1:]:

            def note(layer: nn.Module, _: object, output: object, name: str = name) -> None:
                first = output[0] if isinstance(output, tuple) else output
                if isinstance(first, Tensor):
                    seen.setdefault(f"the layer '{name}' ({type(layer).__name__})", first.clone())

            hooks.enter_context(layer.register_forward_hook(note))
        outputs = model(inputs, state)[0]
    return seen | {f"forward(), in its {key},": outputs[key] for key in COMPARED}


def _first_difference(one: Tensors, other: Tensors) -> str | None:
    return next((key for key in one if key in other and not _close(one[key], other[key])), None)


def _agree(one: Tensors, other: Tensors) -> bool:
    return all(_close(one[key], other[key]) for key in COMPARED)


def _close(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    # What is masked or not finite is for the learner to report.
    one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    share = TOLERANCE if one.is_cpu else GPU_TOLERANCE
    return bool((one - other).abs().max() <= share * other.abs().max() + LEAST_DIFFERENCE)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """A pass in training mode moves running statistics and the random generator."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
