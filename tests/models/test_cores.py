"""The recurrent and attending cores, and the compiled loops beneath them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from elasticrl.models.attention import EpisodicTransformer, PositionCode
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.fast.native import loops, runs_fast
from elasticrl.models.fast.paths import PlainPath
from elasticrl.models.fast.rows import DistinctRows, WindowMemo


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("steps", "lanes", "width", "scale"),
    [(1, 1, 5, 1), (7, 3, 19, 1), (5, 9, 256, 1), (4, 4, 8, 300)],
)
def test_the_lstm_matches_torchs_in_float64_with_gradients(steps, lanes, width, scale):
    core = EpisodicLSTM(11, width)
    assert runs_fast(core.weight_hh_l0)
    done = (torch.rand(lanes, steps) < 0.3).t()
    leaves = [scale * torch.randn(steps, lanes, 11), *torch.randn(2, 1, lanes, width)]
    probe = torch.randn(steps + 2, lanes, width)

    def run(module, dtype):
        features, *state = inputs = [leaf.to(dtype).clone().requires_grad_() for leaf in leaves]
        hidden, state = module.unroll(features, done, tuple(state))
        results = torch.cat([hidden, *state])
        gradients = torch.autograd.grad((results * probe).sum(), [*inputs, *module.parameters()])
        return [each.float() for each in (results, *gradients)]

    expected = run(copy.deepcopy(core).double(), torch.float64)
    assert_close(run(core, torch.float32), expected, atol=1e-5 * scale, rtol=1e-4)


def test_the_lstm_forgets_at_done_and_hides_no_nan():
    core, features = EpisodicLSTM(3, 4), torch.randn(3, 1, 3)
    features[0] = torch.nan
    done = torch.tensor([[False], [False], [True]])
    hidden, _ = core.unroll(features, done, core.initial_state(1))
    assert hidden[:2].isnan().all()
    assert_close(hidden[2:], core(features[2:])[0])


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("length", "chunk"), [(1, 3), (4, 1), (4, 3), (4, 13), (7, 2)])
def test_the_transformer_is_torchs_on_each_window(length, chunk, norm_first):
    core = EpisodicTransformer(8, 2, 2, length, activation="gelu", norm_first=norm_first)
    code, tokens, done = PositionCode(8, 10), torch.randn(13, 4, 8), torch.rand(13, 4) < 0.15
    state, outputs = core.initial_state(4), []
    for part, ends in zip(tokens.split(chunk), done.split(chunk), strict=True):
        output, state = core.unroll(part, ends, state, code, PlainPath())
        outputs.append(output)

    for lane in range(4):
        episodes = torch.arange(13).tensor_split(done[:, lane].nonzero()[:, 0])
        for window in (w for episode in episodes for w in episode.split(length) if len(w)):
            x = tokens[window, lane] + code.pe[: len(window), 0]
            for layer in core.layers:
                x = layer(x, nn.Transformer.generate_square_subsequent_mask(len(window)))
            assert_close(torch.cat(outputs)[window, lane], x)


def test_elu_is_accurate_everywhere():
    magnitudes = torch.cat([torch.logspace(-20, 3, 5000), torch.tensor([0, torch.inf, torch.nan])])
    values = torch.stack([magnitudes, -magnitudes])
    expected = nn.functional.elu(values.double()).float()
    loops().elu(values.numpy())
    assert_close(values, expected, atol=0, rtol=4e-7, equal_nan=True)


def test_a_memo_computes_each_distinct_window_once():
    memo, computed = WindowMemo(2, 3, 2, rounded=True), []

    def function(windows):
        computed.extend({*map(tuple, windows)})
        return torch.from_numpy(windows).float()

    for grids in torch.randint(3, (4, 50, 6, 8), dtype=torch.int32):
        expected = grids.unfold(1, 2, 2).unfold(2, 3, 2).flatten(1).float()
        assert torch.equal(memo(grids.numpy(), function).joined(), expected)
    assert len(computed) == len(set(computed)) > 500


@pytest.mark.parametrize("index", [-1, 2])
def test_a_row_outside_its_table_is_refused(index):
    with pytest.raises(IndexError):
        DistinctRows(torch.zeros(2, 3), np.array([index], np.int32)).summed()
