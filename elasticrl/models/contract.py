"""What the trainer asks of a model."""

import copy
from collections.abc import Callable
from itertools import chain

from torch import Tensor, nn

Tensors = dict[str, Tensor]
State = tuple[Tensor, ...]
Policy = Callable[[Tensors, State], tuple[Tensors, State]]


class Model(nn.Module):
    """Maps (inputs, state) to (outputs, state). Built as `Model(observations, actions, config)`.

    `observations` is a Gymnasium Dict space, in which a lone array has the key "state".

    Inputs are `[T, B, ...]`: the observation's keys; `prev_action` and `reward`, which led to each
    frame; and `done`, true on an episode's first frame, where memory is cleared before the frame
    is read. Outputs are `policy_logits` `[T, B, A]`, `baseline` `[T, B]`, and any named extras.
    The state is a flat tuple of tensors with the batch on axis 1.

    One call on T frames must give the same outputs as T calls on one frame each.
    """

    #: The observation keys that the model reads, or None for all. Unrolls hold only these.
    observation_keys: tuple[str, ...] | None = None

    def initial_state(self, batch_size: int) -> State:
        """The state before any frame, on the model's device."""
        return ()

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        raise NotImplementedError

    def for_acting(self) -> Policy:
        """The same function, for single frames with no gradient, valid until the weights change.

        It may run on one thread while `forward` and its backward pass run on another. Override
        this to do once, for each version of the weights, what every step would repeat.
        """
        return evaluation_view(self)


def evaluation_view(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode that shares the parameters and buffers of `model`."""
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()
