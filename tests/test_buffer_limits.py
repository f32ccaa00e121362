"""Attention and a user's own kernel must fit a core's buffers, as a GEMM's tile must."""

import pytest
from internals import DEFAULT_KERNEL, bundled, case_for

import l2sim
from l2sim import Attention, Compute, InputError, Read, TiledKernel, Write

KIB = 1024
PREFILL = "simulate --attention heads=4,kv_heads=2,length=1024,causal=true"
CUBE, VECTOR = Compute(macs=4096), Compute(vector_bytes=KIB)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--kernel catlass --tile 512x512", "tile 512x512 needs 256 KiB of L0C"),
        ("--kernel pto --tile 272x256", "tile 272x256 needs 136 KiB of L0C"),
        ("--set kernel.layout=tnd --tile 512x512", "tile 512x512 needs 256 KiB of L0C"),
        ("--set kernel.kv_block=512", "256 KiB of L0C for the scores of 128 rows by 512 tokens"),
        ("--soc Ascend950PR_9589 --tile 1024x128", "needs 512 KiB of L0C"),
        ("--tile 2048x512", "tile 2048x512 needs 544 KiB of L1"),
    ],
)
def test_attention_that_does_not_fit_is_refused(cli, flags, words):
    assert words in cli.error(f"{PREFILL} {flags}")


def test_tune_refuses_it_too(cli):
    assert "of L0C" in cli.error(f"{PREFILL.replace('simulate', 'tune')} --kernel catlass --tile 512x512")


@pytest.mark.parametrize(
    "flags", ["--kernel pto --tile 256x256", "--kernel catlass --tile 512x512 --set kernel.cube_rows=256"]
)
def test_scores_may_fill_l0c(cli, flags):
    assert cli.json(f"{PREFILL} {flags}")["tile"] in flags


def test_canns_general_kernel_cuts_its_own_tile_of_512_rows(cli):
    assert cli.json(f"{PREFILL} --tile 512x512")["time_us"] == cli.json(PREFILL)["time_us"]


@pytest.mark.parametrize("kernel", bundled("attention"))
def test_every_preset_fits_every_chip_that_has_vector_cores(kernel):
    chips = [chip for chip in map(l2sim.load_soc, bundled("socs")) if chip.vectors_per_core]
    works = [
        Attention(heads=8, kv_heads=2, length=1024, head_dim=512, dtype="fp32"),
        Attention(heads=128, length=1, kv_length=4096, head_dim=576, value_dim=512, latent=True),
    ]
    assert chips
    for chip in chips:
        for work in works:
            case_for(work.replace(kernel=kernel), chip, "n-group", DEFAULT_KERNEL).tasks.check_fit()


def read(size_kib):
    return Read(0, size_kib * KIB)


def written(size_kib):
    return Write(2**24, size_kib * KIB)


def run(actions, buffers=2):
    return l2sim.simulate(TiledKernel(1, 2, lambda m, n: actions, buffers=buffers), "910B2")


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        ([read(257), CUBE] * 2, "514 KiB of L1"),
        ([read(300), read(300), CUBE], "600 KiB of L1"),
        ([read(1), CUBE, written(129)], "129 KiB of L0C"),
        ([read(385), VECTOR], "385 KiB of UB"),
        ([read(1), VECTOR, written(385)], "385 KiB of UB"),
    ],
)
def test_a_tiled_kernel_that_does_not_fit_is_refused(actions, words):
    with pytest.raises(InputError, match=words):
        run(actions)


@pytest.mark.parametrize(
    ("actions", "buffers", "read_kib"),
    [
        ([read(256), CUBE] * 3 + [written(128)], 2, 768),
        ([read(512), CUBE] * 2, 1, 1024),
        ([read(384), read(64), CUBE, read(64), CUBE], 2, 512),  # one operand is loaded once, and stays
        ([read(512), CUBE], 2, 512),
        ([read(384), VECTOR], 2, 384),
        ([read(2048), written(2048)], 2, 2048),  # a plain copy
    ],
)
def test_a_tiled_kernel_may_fill_the_buffers(actions, buffers, read_kib):
    assert run(actions, buffers).operands["data"].read_bytes == 2 * read_kib * KIB


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-m 1 -n 16777216 -k 16777216", "M=1 N=16777216 K=16777216"),
        ("-m 16777216 -n 16777216 -k 16 --a-layout km", "M=16777216 N=16777216 K=16"),
        ("-m 16777216 -n 256 -k 4096 --dtype w4a8", "A has 16,777,216 rows"),
    ],
)
def test_a_problem_too_large_for_cann_is_refused_in_the_users_terms(cli, flags, words):
    assert words in cli.error(f"simulate {flags} --kernel cann")
