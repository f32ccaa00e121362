"""`tune_tiles` searches the tiles that other work lists, such as attention's rows, step and splits."""

import shlex
from dataclasses import dataclass, replace
from itertools import product

import pytest
from internals import KINDS, Tilings, case_for
from matplotlib.figure import Figure
from toy_kind import Transpose, TransposeCase

import l2sim
from l2sim import Attention, InputError

CHIP = l2sim.load_soc("910B4", cores=4)
A2, A5 = l2sim.load_soc("910B2"), l2sim.load_soc("950PR_9589")
PREFILL = Attention(heads=2, length=4096, kernel="catlass")
LATENT = "latent=true,head_dim=576,value_dim=512"
SMALL = "tune --tiles --attention heads=2,length=256"


@dataclass(frozen=True)
class FixedOrderCase(TransposeCase):
    """A transpose that takes no schedule. Its other tiles are smaller transposes, which must be faster."""

    @classmethod
    def owners(cls, problem):
        return {cls.key}

    @property
    def tile_settings(self):
        return {"HEIGHT": self.work.height}

    def tilings(self, vary):
        heights = vary.get("HEIGHT", [self.work.height])
        cases = [replace(self, work=self.work.replace(height=height)) for height in heights]
        return Tilings(cases, ["A note."])


def test_work_of_a_fixed_order_is_searched_by_its_settings_alone(monkeypatch):
    monkeypatch.setitem(KINDS, "transpose", FixedOrderCase)
    ranking = l2sim.tune_tiles(Transpose(8, 8), CHIP, vary={"HEIGHT": [2, 4]}, workers=1)
    assert [found.name for found in ranking.candidates] == ["HEIGHT=2", "HEIGHT=4", "HEIGHT=8"]
    assert (ranking.recommended.tile_settings, ranking.keeps_baseline) == ({"HEIGHT": 2}, False)
    assert ranking.cause.startswith("The gain comes")
    assert ranking.notes[0] == "A note."
    assert ranking.to_dict()["baseline"]["tile_settings"] == {"HEIGHT": 8}
    assert list(ranking.to_frame()["tile_settings.HEIGHT"]) == [2, 4, 8]
    labels = l2sim.plot(ranking, ax=Figure().add_subplot()).get_yticklabels()
    assert [label.get_text() for label in labels] == [
        "HEIGHT=8 (baseline)",
        "HEIGHT=4",
        "HEIGHT=2 (recommended)",
    ]
    assert l2sim.tune(Transpose(8, 8), CHIP, workers=1).keeps_baseline
    with pytest.raises(InputError, match="decides its own order"):
        l2sim.tune_tiles(Transpose(8, 8), CHIP, "n-group", vary={"HEIGHT": [2]})


def test_work_without_other_tiles_is_refused():
    with pytest.raises(InputError, match="has no other tiles"):
        l2sim.tune_tiles(Transpose(2, 2), CHIP)


def listed(work, soc=A2, **vary):
    return [tuple(case.tile_settings.values()) for case in case_for(work, soc).tilings(vary).cases]


def test_the_largest_tiles_are_those_of_real_kernels():
    assert max(listed(PREFILL)) == (128, 1024, "auto")
    on_the_950 = {(rows, step) for rows, step, _ in listed(PREFILL.replace(kernel="cann"), A5)}
    assert {(128, 128), (64, 256)} <= on_the_950
    assert max(rows * step for rows, step in on_the_950) == 128 * 128


@pytest.mark.parametrize(
    ("changes", "vary", "words"),
    [
        ({}, {"tile_m": 144}, "needs 144 KiB of L0C"),  # 2 x 144 x 128 x 4 B
        ({}, {"kv_step": 1152}, "needs 108 KiB of UB for the softmax"),  # 2 x 8 x 1,152 x (4 + 2) B
        ({"cube_rows": 128}, {"tile_m": 208}, "needs 104 KiB of UB for the output"),  # 2 x 104 x 128 x 4 B
        # Q takes 128 x 1,536 x 2 B, and the six panels take 32 KiB each.
        ({"head_dim": 1536, "value_dim": 128, "tile_m": 64}, {"tile_m": 128}, "needs 576 KiB of L1"),
        ({}, {"kv_splits": 2}, "at most 128 new tokens"),
    ],
)
def test_a_tile_that_a_real_kernel_could_not_hold_is_not_tried(changes, vary, words):
    with pytest.raises(InputError, match=words):
        listed(PREFILL.replace(**changes), **vary)


def test_a_tile_may_need_as_much_room_as_the_users_own():
    assert max(tile[:2] for tile in listed(PREFILL.replace(kernel="cann-general"))) == (512, 1024)


def test_a_value_that_was_asked_for_and_left_out_gets_a_note():
    tilings = case_for(PREFILL, A2).tilings({"tile_m": "64,256", "kv_step": [512]})
    assert [case.tile_settings["tile_m"] for case in tilings.cases] == [64]
    assert tilings.notes[-1].startswith("tile_m=256 was not tried, because tile 256x512 needs 256 KiB of L0C")


def test_decoding_tries_one_height_and_no_part_under_512_tokens():
    tiles = listed(Attention(heads=4, kv_heads=1, length=1, kv_length=2048, kernel="pto"))
    # In a part of 512 tokens, a step of 1,024 is the same as one of 512.
    assert {*tiles, (128, 1024, 4)} == set(product([128], [128, 256, 512, 1024], [1, 2, 3, 4]))
    assert len(tiles) == 15


@pytest.mark.parametrize(
    ("text", "soc"),
    [
        ("heads=3,length=640,causal=true,kernel=pto", CHIP),
        ("heads=8,kv_heads=1,length=1,kv_length=4096,kernel=tilelang", CHIP),
        ("heads=2,length=1,kv_length=2048,head_dim=256", A5),
    ],
)
def test_the_search_comes_close_to_simulating_every_tile_in_every_order(text, soc):
    work, orders = Attention.parse(text), ["row-major", "ranges:inner=m", "n-group:width=1"]
    vary = {"tile_m": [32, 64], "kv_step": [128, 256], "kv_splits": [1, 2, 4]}
    least_us = min(
        l2sim.simulate(
            work.replace(**dict(zip(vary, values, strict=True))), soc, order, cache="block"
        ).time_us
        for *values, order in product(*vary.values(), orders)
    )
    ranking = l2sim.tune_tiles(work, soc, orders, vary=vary, workers=1)
    assert ranking.candidates[0].time_us <= least_us * 1.005


def test_one_long_request_is_split_among_idle_cores():
    work = Attention(heads=1, length=1, kv_length=8192)
    ranking = l2sim.tune_tiles(work, CHIP, kernel="pto", workers=1)
    best = ranking.recommended
    assert (best.tile_settings["kv_splits"], best.schedule) == (4, ranking.baseline.schedule)
    assert min(ranking.board_gains) > 0.3
    assert "4 cores have work instead of 1" in ranking.cause
    again = l2sim.tune_tiles(work, CHIP, kernel=best.kernel, schedule=best.schedule, workers=1)
    assert again.keeps_baseline


def test_with_the_tile_pinned_the_answer_is_that_of_tune():
    work = Attention(heads=4, length=1024, causal=True, kernel="pto")
    pinned = l2sim.tune_tiles(work, CHIP, vary={"tile_m": 128, "kv_step": 256, "kv_splits": 1}, workers=1)
    assert pinned.recommended.schedule == l2sim.tune(work, CHIP, workers=1).recommended.schedule


@pytest.mark.parametrize(
    "flags",
    [
        "heads=4,kv_heads=2,length=512,causal=true --engine analytic",
        "heads=2,length=512,window=128 --kernel catlass --set kernel.tile_m=16 --set kernel.tile=16x128",
        f"heads=32,length=1,kv_length=1024,top_k=512,{LATENT}",
        "heads=8,kv_heads=2,length=1,kv_length=1500+200,page_size=128,kv_dtype=int8 --soc 950PR_9589",
    ],
)
def test_the_screen_is_short_and_its_command_repeats_the_answer(cli, flags):
    command = f"tune --tiles --set cores=4 --workers 1 --attention {flags}"
    lines, answer = cli.text(command).splitlines(), cli.json(command)["recommended"]
    assert len(lines) <= 25
    assert sum("No published" in line for line in lines) == 1
    assert any("your own copy" in line for line in lines) == ("--kernel" not in flags)
    (repeat,) = (shlex.split(line) for line in lines if "l2sim simulate" in line)
    result = cli.json("simulate", *repeat[2:])
    assert (result["time_us"], result["tile"]) == (answer["time_us"], answer["tile"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (",indexer=true", "tiles of an indexer"),
        (" --vary tile_n=128", "Allowed: tile_m, kv_step, kv_splits"),
        (" --vary kv_step=100", "multiple of kv_block"),
        (" --vector buffers=2", "for GEMMs"),
        (" --schedules nope", "unknown schedule"),
        (" --soc H100", "needs vector cores"),
        (" --kernel catlass --tile 512x512", "of L0C"),
    ],
)
def test_bad_input(cli, flags, words):
    assert words in cli.error(SMALL + flags)


def test_too_many_tiles_and_a_vector_consumer_are_refused():
    with pytest.raises(InputError, match="the limit is 1,000"):
        l2sim.tune_tiles(PREFILL, vary={"tile_m": range(1, 100)})
    with pytest.raises(InputError, match="output of a GEMM"):
        l2sim.tune_tiles(PREFILL, vector="buffers=2")
