"""A capture touches exactly the bytes that Triton's interpreter touches, in each program and as often."""

import os
from collections import namedtuple

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.

import numpy as np
import pytest
import torch
import triton
import triton_kernels as kernels
from interpreted_copies import captured, interpreted
from triton.tools.tensor_descriptor import TensorDescriptor

import l2sim
from l2sim.readers.ttir import blocks, capturing, recording


def floats(*shape):
    return torch.ones(shape)


def integers(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32)


def matmul(seed):
    m, n, k = np.random.default_rng(seed).integers(2, 70, 3).tolist()
    arguments = floats(m, k), floats(k, n), floats(m, n), m, n, k, 16, 32, 16, 2
    return kernels.matmul, (-(m // -16) * -(n // -32),), arguments


def attention(_):
    return kernels.attention, (2, 3), (*(floats(2, 96, 16) for _ in "qkvo"), 96, 0.1, 16, 32, 16, True)


def gathered_matmul(seed):
    tokens = np.random.default_rng(seed).permutation(np.arange(64) - 14).clip(-1)
    indices = integers(tokens), integers([2, 0, 2, 1]), integers([48])
    return (
        kernels.gathered_matmul,
        (4,),
        (floats(50, 48), floats(3, 48, 16), floats(50, 16), *indices, 48, 16),
    )


def paged_sum(seed):
    random = np.random.default_rng(seed)
    pages, lengths = integers(random.permutation(20).reshape(5, 4)), integers([0, *random.integers(1, 33, 4)])
    return kernels.paged_sum, (5,), (floats(160, 8), pages, lengths, floats(5, 8), 4, 8, 4 << 2 * seed)


def split_k(_):
    return kernels.split_k, (2, 2, 3), (floats(32, 80), floats(20, 80), floats(32, 20), 20, 80, 16, 3)


def odd_shapes(seed):
    sizes = integers(np.random.default_rng(seed).integers(0, 9, 16))
    return kernels.odd_shapes, (7,), (floats(800), floats(800), floats(56), sizes, 8)


def with_lock(_):
    return kernels.with_lock, (5,), (floats(2, 8), integers([0] * 4), floats(5, 8))


def appended(_):
    wanted = torch.tensor([False, True, True, False, True])
    return kernels.appended, (5,), (floats(5, 8), floats(4, 8), integers([1]), wanted)


def described(_):
    out = TensorDescriptor.from_tensor(floats(20, 40), [16, 16])
    return kernels.described, (2, 3), (floats(20, 40), out, 20, 40, 16)


def in_one_tensor(_):
    whole = floats(100)
    return kernels.scaled, (4,), (whole[3:], whole[50:], 30, 8)


def overflowing(_):
    small, keys = integers(np.arange(32) * 4).to(torch.int8), torch.tensor([-(2**62), 2**63 - 1] * 16)
    return kernels.overflowing, (2,), (floats(256), floats(32), small, keys)


def calling(_):
    return kernels.calling, (3,), (floats(16),)


def joined(_):
    return kernels.joined, (3,), (floats(20, 16), floats(28, 16), floats(48, 16), 20)


def shuffled(seed):
    sizes = integers(np.random.default_rng(seed).integers(0, 8, 24))
    return kernels.shuffled, (3,), (floats(400), floats(24), sizes, 123)


def chained(_):
    return kernels.chained, (4,), (floats(16), integers([0] * 4), integers([0] * 4), -1)


LAUNCHES = [(make, seed) for make in (matmul, gathered_matmul, paged_sum, odd_shapes) for seed in (0, 1)]
LAUNCHES += [(make, 0) for make in (attention, split_k, with_lock, appended, described, in_one_tensor)]
LAUNCHES += [(make, 0) for make in (overflowing, calling, joined, shuffled, chained)]


@pytest.mark.parametrize(("make", "seed"), LAUNCHES)
def test_the_copies_are_the_interpreters(make, seed, monkeypatch):
    kernel, grid, arguments = make(seed)
    captures = [l2sim.from_triton(kernel, grid, *arguments)]
    # A large launch is evaluated in batches, and some programs twice. Tiny limits bring that about here.
    for module, name in (blocks, "_MAX_ELEMENTS"), (recording, "_FEW_EVENTS"), (recording, "_FEW_PROGRAMS"):
        monkeypatch.setattr(module, name, 200 * (module is blocks))
    monkeypatch.setattr(capturing, "_MOST_AT_ONCE", 4)
    captures.append(l2sim.from_triton(kernel, grid, *arguments))
    # The interpreter runs last, so it would go wrong if a capture had changed the user's tensors.
    expected = interpreted(kernel, grid, **dict(zip(kernel.arg_names, arguments, strict=True)))
    assert any(expected)
    for capture in captures:
        assert captured(capture) == expected
    times = {l2sim.simulate(captures[0], engine=engine).time_us for engine in ("event", "simpy")}
    assert len(times) == 1


def test_a_config_gives_its_options_and_its_hook_shapes_the_descriptors():
    def hook(arguments):
        arguments["out"].block_shape = [arguments["BLOCK"]] * 2
        arguments["out"].base.zero_()

    def grid(meta):
        return (meta["num_warps"],)

    configs = [triton.Config({"BLOCK": side}, num_warps=2, pre_hook=hook) for side in (8, 16)]
    names, out = kernels.described.arg_names, TensorDescriptor.from_tensor(floats(32, 32), [1, 1])
    kernel = triton.runtime.Autotuner(kernels.described, names, configs, [], None, None, do_bench=print)
    capture = l2sim.from_triton(kernel, grid, floats(32, 32), out, 32, 32)
    assert [each.copies(1).rows.tolist() for each in (capture, capture.replace(BLOCK=16))] == [
        [8, 8],
        [16, 16],
    ]
    assert out.block_shape == [1, 1]
    assert out.base.all()


def test_tensors_and_numbers_may_come_in_tuples():
    inputs, strides = (floats(64), (floats(64), 3)), namedtuple("Strides", "row column")(16, 1)
    rows, shape = triton.language.constexpr(4), torch.Size([4, 8])
    copies = l2sim.from_triton(kernels.in_tuples, (1,), inputs, floats(64), strides, rows, shape).copies(0)
    assert copies[["tensor", "offset", "rows", "row_bytes", "pitch_bytes"]].to_numpy().tolist() == [
        [name, offset, 4, 32, 64] for name, offset in (("inputs[0]", 0), ("inputs[1][0]", 12), ("out", 0))
    ]


def test_a_sparse_tensor_is_refused():
    with pytest.raises(l2sim.InputError, match="x is a sparse tensor"):
        l2sim.from_triton(kernels.scaled, (1,), torch.eye(8).to_sparse(), floats(8), 8, 8)
