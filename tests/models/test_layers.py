"""The compiled layers against plain torch, at sizes that leave every kind of remainder."""

import math
import platform
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from elasticrl.models.fast.convolution import Convolution
from elasticrl.models.fast.native import loops
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.mlp import TanhMlp
from tests.integration.lab import ROOT


def with_gradients(y, inputs):
    return y, torch.autograd.grad((y * torch.linspace(-1, 2, y.numel()).view_as(y)).sum(), inputs)


@pytest.mark.parametrize("rows", [1, 5, 64, 137])
@pytest.mark.parametrize(
    ("inputs", "width", "layers", "heads"),
    [(4, 64, 2, (2, 1)), (37, 5, 1, ()), (1, 113, 3, (19,)), (16, 48, 2, (1, 1))],
)
def test_an_mlp_and_its_heads(rows, inputs, width, layers, heads):
    torch.manual_seed(0)
    mlp, heads = TanhMlp(inputs, width, layers), nn.ModuleList(nn.Linear(width, n) for n in heads)
    for layer in mlp:
        nn.init.normal_(layer.bias)
    x = torch.randn(inputs, rows).t().requires_grad_()
    leaves = [x, *mlp.parameters(), *heads.parameters()]
    fast, plain = (
        with_gradients(mlp.forward(x, path, heads), leaves) for path in (FastPath(), PlainPath())
    )
    assert "Perceptron" in fast[0].grad_fn.name()
    torch.testing.assert_close(fast, plain, atol=2e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(mlp.forward(x, FastPath(reused=True), heads), fast[0])


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("rows", "channels", "outputs", "count"), [(1, 1, 16, 1), (9, 3, 48, 200), (150, 37, 112, 300)]
)
def test_a_convolution_over_shared_rows(rows, channels, outputs, count, relu):
    torch.manual_seed(0)
    table, layer = (
        torch.randn(rows, channels).requires_grad_(),
        nn.Conv2d(channels, outputs, (2, 3)),
    )
    patches = torch.randint(rows, (count, 6), dtype=torch.int32)
    images = table[patches].view(count, 2, 3, channels).permute(0, 3, 1, 2)
    plain = (functional.relu if relu else functional.elu)(layer(images)).flatten(1)
    fast = Convolution(layer.weight, layer.bias, relu=relu)(table, patches.numpy())
    leaves = [table, *layer.parameters()]
    torch.testing.assert_close(
        with_gradients(fast, leaves), with_gradients(plain, leaves), atol=2e-4, rtol=1e-4
    )


def test_a_patch_outside_the_table_is_refused():
    layer = Convolution(torch.zeros(16, 2, 1, 1), torch.zeros(16), relu=True)
    with pytest.raises(IndexError, match="table"):
        layer(torch.zeros(3, 2), np.array([[3]], np.int32))


def test_cells_are_numbered_by_their_contents_whichever_of_them_change():
    generator, path = np.random.default_rng(0), FastPath(reused=True)
    words = np.zeros((40, 3, 8, 5), np.int32)
    for before, frame in pairwise(words):
        frame[...] = before ^ (generator.random(frame.shape) < 0.02)
    for half in np.split(words, 2):
        table, index = path.cells("key", half, 4, lambda cells: torch.from_numpy(cells).float())
        cells = half.reshape(20, 3, 2, 4, 5).transpose(0, 2, 4, 1, 3).reshape(20, 2, 5, 12)
        assert np.array_equal(table.numpy()[index], cells)
        assert len(np.unique(index)) == len(np.unique(cells.reshape(-1, 12), axis=0))


def chosen(logits, uniforms):
    choices = np.empty(len(uniforms), np.int64)
    loops().choose(np.float32([logits] * len(uniforms)), np.float32(uniforms), choices)
    return choices.tolist()


def test_a_choice_is_where_a_uniform_number_falls_among_the_probabilities():
    logits = [-math.inf, 1000, -math.inf, 1000 + math.log(3), -math.inf]
    assert chosen(logits, [0, 0.24, 0.26, 1 - 2**-24]) == [1, 1, 3, 3]


@pytest.mark.parametrize("spoiled", [math.nan, math.inf, -math.inf])
def test_spoiled_logits_still_give_an_action_that_is_not_masked(spoiled):
    assert chosen([-math.inf, spoiled], [0, 0.5, 0.99]) == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++")
def test_the_product_for_each_instruction_set(tmp_path):
    program, source = tmp_path / "products", Path(__file__).with_name("products.cpp")
    flags = "-std=c++17", "-O1", "-fsanitize=address", f"-I{ROOT / 'elasticrl/csrc/layers'}"
    subprocess.run(["g++", *flags, source, "-o", program], check=True)
    assert "portable" in subprocess.check_output([program], text=True)
