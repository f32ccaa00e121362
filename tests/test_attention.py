"""Attention: its traffic by hand, its floors, its orders, its commands, and its measured times."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import DEFAULT_KERNEL, ORDERS_UNMEASURED, READ, attention_settings, case_for, with_cann_kernel
from internals import attention_layout_OPERANDS as OPERANDS
from support import ROUND_CHIP, SAMPLES, SCHEDULES, TASK_SCHEDULES, assert_logs_agree, lines_of, logs_of

import l2sim
from l2sim import Attention, InputError

KIB = 1024
SMALL = "--attention heads=4,kv_heads=2,length=512,head_dim=128,causal=true"
PUBLISHED = Path(__file__).parents[1] / "validation" / "attention" / "published.csv"
# Only the ports and the arithmetic take time. The two vector cores make one pass over 64 KiB in 128 cycles.
PLAIN = ROUND_CHIP.replace(memory_bandwidth="1000TB/s", vector_pass_bytes_per_cycle=256, vector_step_cycles=0)
DIRECT = PLAIN.replace(direct_vector_path=True)


def moved_kib(result):
    return {name: (own.read_bytes / KIB, own.written_bytes / KIB) for name, own in result.operands.items()}


def test_the_traffic_of_one_step_by_hand():
    """128 rows by 512 tokens, with heads of 128: K and V are 4TD bytes, and the workspace 12RT + 8RD."""
    result = l2sim.simulate(Attention(heads=1, length=128, kv_length=512))
    inputs = {"Q": (32, 0), "K": (128, 0), "V": (128, 0), "O": (0, 32)}
    assert moved_kib(result) == inputs | {"S": (256, 256), "P": (128, 128), "partial_O": (64, 64)}
    assert result.memory_read_bytes == 288 * KIB
    assert result.flops == 2 * 2 * 128 * 512 * 128


def test_the_time_of_one_block_by_hand():
    result = l2sim.simulate(Attention(heads=1, length=128, kernel="cann-tnd").replace(task_cycles=100), PLAIN)
    scores = (256 + 256) + (100 + 512) + 1024  # load Q and K, multiply, store S
    softmax = 512 + 8 * 128 + 512
    product = 256 + 512 + 1024  # V is already in L1
    update = 512 + (4 + 5) * 128 + 512
    assert result.cycles == scores + softmax + product + update


def bare(kernel, **sizes):
    """Attention on a kernel without its fitted overheads."""
    return Attention(kernel=kernel, **sizes).replace(task_cycles=0, softmax_cycles=0, mask_cycles=0)


def test_the_direct_path_by_hand():
    result = l2sim.simulate(bare("cann-950", heads=1, length=128), DIRECT)
    scores, softmax, product = 256 + 256 + 512, 5 * 128, 512
    update = (2 + 2) * 128 + 512  # The output is then stored.
    assert result.cycles == scores + softmax + product + update
    assert set(result.operands) == {"Q", "K", "V", "O"}


def test_a_wide_partial_output_goes_through_l2_even_on_the_950():
    result = l2sim.simulate(Attention(heads=1, length=128, kv_length=256, head_dim=256), "950PR_9589")
    assert set(result.operands) >= {"partial_O"}
    assert not {"S", "P"} & set(result.operands)
    assert moved_kib(result)["partial_O"] == (2 * 128, 2 * 128)


def cycles_of_a_step(work, soc):
    """Return what one more step of 128 tokens adds, once the pipeline is full."""
    short, long = (
        l2sim.simulate(work.replace(kv_length=tokens, kv_splits=1), soc) for tokens in (4096, 4224)
    )
    return long.cycles - short.cycles


def test_the_950_does_not_load_a_partial_output_while_its_vector_cores_work():
    work = bare("cann-950", heads=1, length=128, head_dim=256)
    softmax, load, update = 5 * 128, 1024, 2 * 256
    assert cycles_of_a_step(work, DIRECT) == softmax + load + update
    # The partial O is two chunks, and each shows the latency of its load.
    assert cycles_of_a_step(work, DIRECT.replace(l2_latency_cycles=100)) == softmax + load + update + 2 * 100


def test_a_running_sum_that_does_not_fit_ub_makes_a_trip_between_steps():
    work = bare("cann-950", heads=1, length=128, head_dim=512).replace(spills_output=True)
    soc = DIRECT.replace(store_bytes_per_cycle=128)
    # The sum's store hides behind the next softmax and the next partial O's load.
    assert cycles_of_a_step(work, soc) == 5 * 128 + 2048 + 2048 + 2 * 512
    three_steps = l2sim.simulate(work.replace(kv_length=384, kv_splits=1), soc)
    assert moved_kib(three_steps)["partial_O"] == ((3 + 2) * 256, (3 + 2) * 256)


def test_a_whole_tile_is_multiplied_and_stored_for_one_row():
    """The tile takes half of L0C, so the next P V waits until it has been stored."""
    work = bare("cann-950", heads=1, length=1, head_dim=256).replace(whole_tiles=True)
    soc = DIRECT.replace(l0c_size="256KiB")
    assert cycles_of_a_step(work, soc) == 1024 + 2048
    assert moved_kib(l2sim.simulate(work.replace(kv_length=128), soc))["partial_O"] == (1, 128)


def test_the_950_masks_every_step_of_a_causal_prefill():
    work = bare("cann-950", heads=1, length=128, causal=True).replace(mask_cycles=1000)
    assert cycles_of_a_step(work, DIRECT) == (5 + 1 + 2) * 128 + 1000
    assert cycles_of_a_step(work.replace(masks_all_steps=False), DIRECT) == 2 * 512  # The cube is slower.


@pytest.mark.parametrize(
    ("sizes", "kv_splits", "whole_tiles", "spills_output"),
    [
        ("kv_heads=4,head_dim=256", 1, True, False),
        ("kv_heads=1,head_dim=256", 16, True, False),
        ("kv_heads=1,head_dim=256,batch=4", 8, True, False),
        ("kv_heads=1,head_dim=256,batch=13", 1, True, False),
        ("kv_heads=1,head_dim=256,kv_length=2000", 1, True, False),
        ("kv_heads=4", "auto", False, False),
        ("kv_heads=2,head_dim=512", 1, False, False),
        ("kv_heads=4,head_dim=512,length=128", 1, False, True),
        ("kv_heads=4,head_dim=256,length=128,causal=true", 1, False, False),
        ("head_dim=576,value_dim=512,latent=true", "auto", False, False),
    ],
)
def test_what_cann_does_with_wide_heads_on_the_950(sizes, kv_splits, whole_tiles, spills_output):
    work = Attention(heads=64, length=1, kv_length=4096).replace(**attention_settings(sizes))
    kernel = with_cann_kernel(work, l2sim.load_soc("950PR_9589")).kernel
    assert (kernel.kv_splits, kernel.whole_tiles, kernel.spills_output) == (
        kv_splits,
        whole_tiles,
        spills_output,
    )


def test_the_next_task_fills_the_pipeline_while_this_one_drains():
    """Two tasks of one block. Loads take no time, so only the cube and the vector cores count."""
    soc = DIRECT.replace(load_bytes_per_cycle=1e9, store_bytes_per_cycle=1e9)
    work = bare("cann-950", heads=2, length=128)
    # Q K^T, both softmaxes and both updates follow one another, and the cube does the rest meanwhile.
    assert l2sim.simulate(work, soc).cycles == pytest.approx(512 + 2 * 640 + 2 * 512, abs=1)
    one_by_one = l2sim.simulate(work.replace(overlaps_tasks=False), soc)
    # Here only the second Q K^T overlaps anything: the first update.
    assert one_by_one.cycles == pytest.approx(512 + 2 * (640 + 512 + 512), abs=1)


def test_the_vector_cores_pay_for_each_step_each_mask_and_each_chunk():
    def added_cycles(work, soc=PLAIN, **changes):
        return l2sim.simulate(work.replace(**changes), soc).cycles - l2sim.simulate(work, PLAIN).cycles

    work = bare("cann-general", heads=1, length=128)
    assert added_cycles(work, softmax_cycles=1000, mask_cycles=300) == 1000
    assert added_cycles(work.replace(causal=True), softmax_cycles=1000, mask_cycles=300) == 1300
    # 512 rows of 128 scores are four chunks, and so are their partial outputs.
    tall = work.replace(length=512, kv_length=128)
    assert added_cycles(tall, PLAIN.replace(vector_step_cycles=10)) == (4 + 4) * 10


def test_a_task_of_the_general_kernel_has_a_whole_group_and_whole_steps():
    """512 rows are 128 tokens of four heads. The first four tasks take one step, and the others two."""
    work = Attention(heads=4, kv_heads=1, length=1024, causal=True)
    result = l2sim.simulate(work, l2sim.load_soc(cores=1))
    assert result.tiles == 8
    assert moved_kib(result)["K"] == (12 * 128, 0)
    assert moved_kib(result)["S"] == (12 * 1024, 12 * 1024)


def test_balancing_cuts_only_the_tasks_that_straddle_two_cores():
    """Three tasks of four steps on two cores: the second is cut in half."""
    work, soc = Attention(heads=3, length=128, kv_length=2048), l2sim.load_soc(cores=2)
    assert l2sim.order(work, soc).cores == [[[0, 0, 0], [0, 0, 1]], [[0, 1, 1], [0, 0, 2]]]
    result = l2sim.simulate(work, soc)
    assert moved_kib(result)["split_O"] == (2 * 64, 2 * 64)
    assert moved_kib(result)["O"] == (0, 3 * 32)


@pytest.mark.parametrize(
    ("sizes", "soc", "name", "tile", "merges_group"),
    [
        ("kv_heads=8,length=1024", "910B2", "cann-general", "512x512", True),
        ("kv_heads=8,length=1024,layout=tnd", "910B2", "cann-tnd", "128x512", False),
        ("kv_heads=8,length=900+77", "910B2", "cann-tnd", "128x512", False),
        ("kv_heads=8,length=1,kv_length=9000,page_size=128", "910B2", "cann-tnd", "128x512", False),
        ("length=1024,layout=tnd", "910B2", "cann-general", "512x512", True),
        ("kv_heads=8,length=1024,layout=tnd,head_dim=512", "910B2", "cann-general", "512x512", True),
        ("kv_heads=8,length=1,kv_length=9000", "910B2", "cann-general", "32x8192", True),
        ("kv_heads=2,length=1,kv_length=9000", "910B2", "cann-general", "128x2048", True),
        ("kv_heads=8,length=2,kv_length=9000,causal=true", "910B2", "cann-general", "256x1024", True),
        ("kv_heads=8,length=1024", "950PR_9589", "cann-950", "128x128", False),
        ("kv_heads=2,length=3,kv_length=512", "950PR_9589", "cann-950", "64x256", True),
        ("kv_heads=2,length=4,kv_length=512", "950PR_9589", "cann-950", "64x256", False),
        ("length=1,kv_length=512,head_dim=256", "950PR_9589", "cann-950", "128x128", True),
    ],
)
def test_cann_chooses_the_kernel_and_its_tile(sizes, soc, name, tile, merges_group):
    kernel = with_cann_kernel(
        Attention(heads=32, length=1).replace(**attention_settings(sizes)), l2sim.load_soc(soc)
    ).kernel
    assert (kernel.name, kernel.tile, kernel.merges_group) == (name, tile, merges_group)


def test_decoding_does_not_cache_k_and_v_that_overflow_l2():
    """K and V take 2 MiB, so the threshold is an L2 of 1.67 MiB."""
    work = Attention(heads=2, length=1, kv_length=2048)
    hit_rates = [
        l2sim.simulate(work, l2sim.load_soc(cores=1, l2_size=size)).operands["K"].read_hit_rate
        for size in ("1536KiB", "3MiB")
    ]
    assert hit_rates == [0, 0.5]  # A cached line also has the other head's row.


def test_stated_settings_hold_whichever_kernel_cann_chooses(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('extends = "cann"\nlead = 2\n')
    work = Attention(heads=2, length=1024)
    for stated in (work.replace(lead=2), work.replace(kernel=path)):
        kernel = with_cann_kernel(Attention.from_keys(stated.to_dict()), l2sim.load_soc()).kernel
        assert (kernel.name, kernel.tile, kernel.lead, kernel.slots) == ("cann-general", "512x512", 2, 3)


def test_causal_tasks_stop_at_the_diagonal_and_a_group_shares_k_and_v():
    result = l2sim.simulate(Attention(heads=4, kv_heads=2, length=1024, causal=True, kernel="cann-tnd"))
    blocks, steps = 4 * 36, 4 * (4 * 1 + 4 * 2)
    moved = moved_kib(result)
    assert (moved["K"], moved["S"], moved["mask"]) == ((32 * blocks, 0), (64 * blocks,) * 2, (16 * 32, 0))
    assert moved["partial_O"] == (64 * steps,) * 2
    assert result.operands["K"].memory_read_bytes == 2 * 1024 * 256
    assert result.flops == 4 * 4 * 128 * 1024 * 1025 // 2


@pytest.mark.parametrize(
    ("kernel", "steps", "sum_kib", "ring_kib", "order"),
    [
        ("cann-tnd", 8, 64, 3 * 256, "row-major"),
        ("catlass", 9, 64, 3 * 256, "row-major"),
        ("pto", 16, 64, 8 * 128, "n-group:width=1,zigzag=false"),
        ("tilelang", 32, 32, 14 * 32, "ranges"),
    ],
)
def test_each_kernel_has_its_own_steps_and_rings(kernel, steps, sum_kib, ring_kib, order):
    work = Attention(heads=1, length=128, kv_length=4096, causal=True).replace(kernel=kernel, kv_splits=1)
    result = l2sim.simulate(work)
    assert moved_kib(result)["partial_O"] == (steps * sum_kib,) * 2
    assert result.operands["S"].memory_write_bytes == ring_kib * KIB
    assert result.schedule == order


def test_decoding_packs_a_group_and_reads_each_sequence_once():
    lengths = [300, 1000, 77] * 3
    result = l2sim.simulate(Attention(heads=16, kv_heads=2, length=1, kv_length=lengths, page_size=32))
    assert result.tiles == 9 * 2
    assert result.operands["K"].read_bytes == result.operands["K"].memory_read_bytes == sum(lengths) * 512
    assert result.operands["S"].written_bytes == sum(lengths) * 16 * 4


def test_latent_attention_loads_no_v_and_idle_cores_get_a_part_each():
    work = Attention(heads=128, length=1, kv_length=4096, head_dim=576, value_dim=512, latent=True)
    whole, split = l2sim.simulate(work.replace(kv_splits=1)), l2sim.simulate(work)
    assert "V" not in whole.operands
    assert whole.operands["K"].read_bytes == split.operands["K"].read_bytes == 4096 * 576 * 2
    assert (whole.tiles, split.tiles) == (1, 8)
    assert moved_kib(split)["split_O"] == (8 * 256, 8 * 256)
    assert split.operands["O"].written_bytes == 128 * 512 * 2
    assert split.cycles < whole.cycles / 2


@st.composite
def cases(draw, direct=False):
    kv_heads, batch, latent = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(0, 4)) == 0
    some = st.sampled_from([16, 32, 64]) if draw(st.booleans()) else st.integers(1, 70)
    lengths = [1] * batch if draw(st.integers(0, 2)) == 0 else [draw(some) for _ in range(batch)]
    work = Attention(
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=1 if latent else kv_heads,
        length=lengths,
        kv_length=[length + draw(st.just(0) | some) for length in lengths],
        head_dim=draw(st.sampled_from([32, 48, 128, *[640] * direct])),
        value_dim=draw(st.sampled_from([None, 32])),
        causal=draw(st.booleans()),
        latent=latent,
        kernel=draw(st.sampled_from(["cann", "cann-950", "catlass", "pto", "tilelang"])),
    ).replace(
        tile_m=draw(st.sampled_from([16, 32])),
        kv_block=16,
        kv_step=draw(st.sampled_from([16, 32])),
        page_size=draw(st.sampled_from([None, 8, 32])),
        kv_splits=draw(st.sampled_from([1, 2, "auto", "balanced"])),
        overlaps_tasks=draw(st.booleans()),
        whole_tiles=draw(st.booleans()),
        spills_output=draw(st.booleans()),
        decode_heads=draw(st.integers(1, 2)),
        layout=draw(st.sampled_from(["tnd", "bsnd", "bnsd"])),
        l1_blocks=draw(st.integers(1, 4)),
    )
    soc = l2sim.load_soc(
        cores=draw(st.integers(1, 5)),
        l2_sets=draw(st.sampled_from([5, 64, 4096])),
        l2_ways=4,
        direct_vector_path=direct,
        memory_bandwidth=draw(st.sampled_from(["8GB/s", "1TB/s"])),
    )
    schedule = draw(st.sampled_from(["", "sawtooth:"])) + draw(st.one_of(*SCHEDULES.values(), TASK_SCHEDULES))
    return case_for(work, soc, schedule, DEFAULT_KERNEL)


@settings(max_examples=settings().max_examples // 2)
@given(cases() | cases(direct=True), st.sampled_from(["cold", "warm", "rotating"]))
def test_the_engines_agree(case, start):
    assert_logs_agree(case, start, "line")


@given(cases())
def test_no_time_is_below_a_floor_and_the_output_is_written_once(case):
    work, soc = case.work, case.soc
    result = l2sim.simulate(work, soc, case.schedule)
    sizes = work.distinct_bytes()
    assert result.cycles >= work.flops / 2 / soc.macs_fp16 / soc.cores
    assert result.cycles >= 0.999 * (sizes["Q"] + sizes["K"] + sizes["V"]) / soc.memory_bytes_per_cycle
    assert all(result.operands[name].memory_read_bytes >= sizes[name] for name in "QKV" if sizes[name])

    written, scores = Counter(), 0
    for phase, log, _ in logs_of(case)[1]:
        for item, row in log[["item", "transfer"]].tolist():
            transfer = phase.transfers[row]
            name, address = OPERANDS[transfer["operand"]], phase.bases[item, transfer["operand"]]
            if name == "O":
                shape = transfer[["rows", "row_bytes", "pitch_bytes"]].tolist()
                written.update(lines_of(int(address + transfer["offset"]), *shape, line_bytes=32))
            scores += (
                (name == "S" and transfer["kind"] != READ) * transfer["row_bytes"] // work.kernel.sum_bytes
            )
    assert (len(written), set(written.values())) == (sizes["O"] // 32, {1})
    assert max(written) - min(written) + 1 == len(written)
    visible = work.flops // 2 // (work.head_dim + work.output_dim)
    assert scores >= visible if work.causal else scores == visible


@given(cases())
def test_a_ring_is_read_only_after_its_store_and_rewritten_only_after_that_read(case):
    phase, log, _ = logs_of(case)[1][0]
    transfers, last = phase.transfers[log["transfer"]], {}
    addresses = phase.bases[log["item"], transfers["operand"]] + transfers["offset"]
    for row, transfer, address in zip(log, transfers, addresses.tolist(), strict=True):
        if OPERANDS[transfer["operand"]] in ("S", "P", "partial_O"):
            kind, end_tick = last.get((row["core"], address), (READ, 0))
            assert kind != transfer["kind"]
            assert end_tick <= row["start_tick"]
            last[row["core"], address] = transfer["kind"], row["end_tick"]
    assert {kind for kind, _ in last.values()} == {READ}


def order_of(schedule, **sizes):
    found = l2sim.order(Attention(causal=True, kernel="cann-tnd", **sizes), l2sim.load_soc(cores=2), schedule)
    return [" ".join(f"{m}{n}" for _, m, n in core) for core in found.cores]


def test_orders_by_hand():
    sizes = {"heads": 4, "length": 256}
    assert order_of("n-group", **sizes) == ["00 02 10 12", "01 03 11 13"]
    assert order_of("n-group:width=2,zigzag=false", **sizes) == ["00 10 02 12", "01 11 03 13"]
    assert order_of("ranges", **sizes) == ["00 10 01 11", "02 12 03 13"]
    assert order_of("sections:kv_heads=2", **sizes) == ["10 00 12 02", "11 01 13 03"]
    assert order_of("sections:kv_heads=1", kv_heads=2, **sizes) == order_of("sections:kv_heads=2", **sizes)
    assert order_of("ranges", heads=1, length=1024) == ["00 10 20 30 40", "50 60 70"]
    assert order_of("ranges:balanced=false", heads=1, length=1024) == ["00 10 20 30", "40 50 60 70"]


def test_walking_back_and_forth_finds_the_last_tokens_in_l2():
    """K and V take 4 MiB, of which L2 holds about a third beside the workspace."""
    work = Attention(heads=1, length=1024, kv_length=8192, kernel="cann-tnd")
    soc = l2sim.load_soc(cores=1, l2_size="3MiB", l2_index="modulo")
    onward, turning = (l2sim.simulate(work, soc, name).operands["K"] for name in ("n-group", "sawtooth"))
    assert onward.memory_read_bytes == 8 * onward.distinct_bytes
    assert turning.memory_read_bytes < 0.75 * onward.memory_read_bytes


def test_the_block_cache_comes_close_and_hands_over_where_lines_are_shared():
    work, soc = Attention(heads=16, length=2048, kernel="cann-tnd"), l2sim.load_soc(cores=8, l2_size="18MiB")
    exact, quick = (l2sim.simulate(work, soc, cache=cache) for cache in ("line", "block"))
    assert exact.memory_read_bytes > 2 * sum(work.distinct_bytes().values())
    assert quick.cache == "block"
    assert quick.time_us == pytest.approx(exact.time_us, rel=0.02)
    assert l2sim.simulate(work.replace(length=200), cache="block").cache == "line"


def test_tune_finds_that_fewer_heads_at_a_time_fit_l2(cli):
    flags = "--attention heads=8,length=1024,kv_length=2048,kernel=cann-tnd --set cores=4 --set l2_size=9MiB"
    flags += " --set memory_bandwidth=60GB/s"
    ranking = cli.json(f"tune {flags} --workers 1 --engine analytic")
    assert ranking["gain"] > 0.1
    assert {own["model"] for own in ranking["candidates"]} == {"block"}
    families = {own["schedule"].partition(":")[0] for own in ranking["candidates"]}
    assert families == {"row-major", "n-group", "ranges", "sections", "sawtooth"}
    assert ORDERS_UNMEASURED in ranking["notes"]
    again = cli.json(f"simulate {flags} --cache block {ranking['recommended']['flags']}")
    assert again["time_us"] == ranking["recommended"]["time_us"]


def test_every_command_takes_attention_and_warns_where_an_order_is_chosen(cli, tmp_path):
    trace = tmp_path / "trace.json"
    for command in (
        f"simulate --trace {trace} --plot {tmp_path}/roofline.png --picture roofline --per-core",
        "tune --schedules ranges --workers 1",
        f"order --plot {tmp_path}/order.png",
        "sweep --vary kernel=cann,pto --workers 1",
        "size --l2-sizes 8MiB,96MiB --find l2,upgrade --no-retune --workers 1",
    ):
        text = " ".join(cli.text(f"{command} {SMALL}").split())
        assert ("compares two orders of attention" in text) == command.startswith("tune")
    names = Counter(event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    assert (names["mad"], names["passes"]) == (2 * 16, 16 + 4)


def test_a_sweep_varies_attention_and_can_be_repeated(tmp_path):
    work = Attention(heads=2, length=256, kernel="pto")
    sweep = l2sim.sweep(work, {"length": "256:512:x2", "batch": [2], "kernel.lead": [0]}, workers=1)
    expected = l2sim.simulate(work.replace(length=512, batch=2, lead=0))
    assert sweep.rows[1]["time_us"] == expected.time_us
    sweep.save(tmp_path / "sweep.json")
    assert l2sim.repeat_sweep(tmp_path / "sweep.json", workers=1).rows == sweep.rows


def test_the_kernel_is_canns_unless_one_is_named(cli):
    default, cann, pto = (
        cli.json(f"simulate {SMALL} {flag}") for flag in ("", "--kernel cann", "--kernel pto")
    )
    assert default == cann
    assert (cann["tile"], pto["tile"]) == ("512x512", "128x256")
    work = Attention.parse(SMALL.split()[1])
    assert l2sim.simulate(work, kernel="pto").time_us == pto["time_us"]
    assert cli.json(f"simulate {SMALL} --tile 64x256 --set kernel.kv_splits=1")["tiles"] == 32


def test_a_chip_with_no_vector_rates_borrows_them_and_says_so():
    work = Attention(heads=1, length=256)
    result = l2sim.simulate(work, l2sim.load_soc(vector_pass_bytes_per_cycle=None))
    assert result.time_us == l2sim.simulate(work).time_us
    assert any("does not give vector_pass_bytes_per_cycle" in note for note in result.notes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--attention heads=8", "no value for length"),
        ("--attention heads=8,lenght=64", "did you mean length"),
        ("--attention heads=8,length=64,heads=4", "twice"),
        ("--attention heads=8,length=16,384", "one number or a list"),
        ("--attention heads=8,length=131,072", "write 131072 or 131+072"),
        ("--attention heads=8,length=128+256,batch=3", "2 and 3 sequences"),
        ("--attention heads=8,length=64,causal", "length is"),
        ("--attention heads=8,kv_heads=3,length=64", "must divide heads"),
        ("--attention heads=8,length=640,77,batch=3", "2 and 3 sequences"),
        ("--attention heads=8,length=64,kv_length=32,causal=true", "at least length"),
        ("--attention heads=8,length=64,page_size=48", "page_size is 48"),
        ("--attention heads=4096,length=1048576", "the limit is"),
        ("--attention heads=1,length=1048576,causal=true", "the limit is"),
        (f"{SMALL} -m 128", "leave -m out"),
        (f"{SMALL} --kernel triton", "unknown kernel for attention"),
        (f"{SMALL} --set kernel.lead=3", "4 steps are under way"),
        (f"{SMALL} --split-k 2", "are for GEMMs"),
        (f"{SMALL} --engine analytic", "not attention"),
        (f"{SMALL} --soc H100", "needs vector cores"),
        ("-m 128 -n 128 -k 128 --schedule sections", "not a GEMM"),
    ],
)
def test_bad_input_is_named(cli, flags, words):
    assert words in cli.error(f"simulate {flags}")


@pytest.mark.parametrize("family", ["ranges", "sections", "sawtooth"])
def test_a_gemm_is_not_searched_over_attentions_orders(family):
    with pytest.raises(InputError, match="not a GEMM"):
        l2sim.tune(l2sim.Gemm(m=256, n=256, k=256), schedules=family)


def some_rows(source, path, keep):
    header, *rows = source.read_text().splitlines()
    path.write_text("\n".join([header, *filter(keep, rows)]) + "\n")
    return path


def test_published_times_of_other_kernels(tmp_path):
    def keep(row):
        return ",8192,8192," in row or "FlashAttentionScore" in row

    validation = l2sim.validate(some_rows(PUBLISHED, tmp_path / "some.csv", keep), workers=1)
    assert validation.total.rows == 4
    assert validation.total.mean_error < 0.2
    assert sum("unknown kernel for attention" in (row.reason or "") for row in validation.rows) == 3


def test_cann_bench_on_both_chips():
    validation = l2sim.validate(PUBLISHED.with_name("cannbench.csv"), workers=1)
    for soc, limit in (("Ascend910B2", 0.15), ("Ascend950PR_9589", 0.25)):
        assert fmean(abs(row.error) for row in validation.rows if row.soc == soc) < limit


@pytest.mark.parametrize(("name", "rows", "limit"), [("fia_950", 26, 0.10), ("fia_mla_910b3", 4, 0.20)])
def test_published_times_of_wide_heads_and_mla(name, rows, limit):
    total = l2sim.validate(PUBLISHED.with_name(f"{name}.csv"), workers=1).total
    assert total.rows == rows
    assert total.mean_error < limit


def test_canns_times(cli, tmp_path):
    source = SAMPLES.parent / "measurements" / "vendor_attention_910b.csv"
    if not source.exists():
        pytest.skip("the vendor's database is not ours to ship")
    path = some_rows(source, tmp_path / "some.csv", lambda row: 300 < float(row.split(",")[-1]) < 330)
    scores = cli.json(f"validate {path} --soc 910B2 --workers 1")["scores"]
    assert scores["some.csv (prefill)"]["mean_error"] < 0.10
    assert scores["some.csv (decode)"]["mean_error"] < 0.12


def test_a_file_of_times_is_not_misread(tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("q_heads,s_q,params,time_us\n2,256,,70\n2,256,window=64,50\n")
    good, bad = l2sim.validate(path, workers=1).rows
    assert good.predicted_us == l2sim.simulate(Attention(heads=2, length=256)).time_us
    assert "line 3: unknown word in params 'window'" in bad.reason
    with pytest.raises(InputError, match="times of attention"):
        l2sim.calibrate(path)
    path.write_text("q_heads,s_q,causal,window,who,time_us\n2,256,1.0,,me,50\n2,256,1.0,64,me,50\n")
    validation = l2sim.validate(path, workers=1)
    good, bad = validation.rows
    assert good.shape.startswith("1 request in a causal")
    assert "window is '64', which would change the work" in bad.reason
    assert "are not used: window, who" in " ".join(validation.notes)
