import shlex

import internals
import pytest
from hypothesis import given, settings
from internals import CHECKS
from support import ROUND_CHIP, assert_counts_runs, small_cases

import l2sim
from l2sim import Gemm

# 12 x 6 tiles: three even waves on 24 cores, and a working set well inside L2.
SOUND = "-m 1536 -n 1536 -k 2048"
SMALL_L2 = "--set l2_size=12MiB"
ONCE = "-m 128 -n 24576 -k 2048 --set l2_size=6MiB"
HABIT_FLAGS = ("--separate", "--row-copies", "--offsets")

# For each check: a kernel with the fault, one without it, and part of the flags that mend it.
PAIRS = [
    ("block-dim", f"{SOUND} --set kernel.block_dim=8", SOUND, "--set kernel.block_dim=24"),
    ("block-dim", "-m 128 -n 256 -k 32000", SOUND, "--split-k"),
    ("block-dim", "-m 512 -n 512 -k 256", "-m 512 -n 512 -k 256 --tile 64x128x256", "--tile"),
    (
        "l2-order",
        f"-m 3072 -n 6144 -k 2048 {SMALL_L2} --schedule row-major",
        f"{SOUND} --schedule row-major",
        "--schedule n-group:width=",
    ),
    ("last-wave", "-m 640 -n 1280 -k 2048", SOUND, "--"),
    ("small-copies", f"{SOUND} --tile 128x128x32", SOUND, "--tile 128x128x"),
    ("row-copies", f"{SOUND} --row-copies a --set row_copy_cycles=40", SOUND, "--row-copies none"),
    (
        "row-copies",
        f"{SOUND} --lda 65792 --set row_copy_cycles=40",
        f"{SOUND} --lda 65280 --set row_copy_cycles=40",
        "--lda none",
    ),
    ("alignment", f"{SOUND} --ldb 2049", f"{SOUND} --ldb 2304", "--ldb 2304"),
    ("pitch-conflict", f"{SOUND} --ldb 16384", f"{SOUND} --ldb 16640", "--ldb 16640"),
    ("short-rows", f"{SOUND} --tile 128x256x64", SOUND, "--tile 128x256x256"),
    ("short-rows", f"{SOUND} --b-layout kn --tile 128x64x256", f"{SOUND} --b-layout kn", "--"),
    ("double-buffering", f"{SOUND} --set kernel.buffers=1", SOUND, "--set kernel.buffers=2"),
    ("double-buffering", f"{SOUND} --set kernel.buffers=1 --tile 128x256x512", SOUND, "--tile 128x256x256"),
    ("double-buffering", f"{SOUND} --set kernel.l0_buffers=1", SOUND, "--set kernel.l0_buffers=2"),
    (
        "resident-operand",
        "-m 12288 -n 128 -k 1024 --tile 64x128x256",
        "-m 12288 -n 128 -k 4096 --tile 64x128x256",
        "--set kernel.resident=b",
    ),
    ("partial-sums", f"{SOUND} --split-k 4", SOUND, "--split-k 1"),
    ("partial-sums", f"{SOUND} --separate partial-sums", SOUND, "--separate none"),
    ("bias", f"{SOUND} --separate bias", f"{SOUND} --bias", "--bias --separate none"),
    (
        "quantisation",
        f"{SOUND} --out-dtype int8 --separate quantisation",
        f"{SOUND} --out-dtype int8",
        "--separate none",
    ),
    ("bypass", f"{ONCE} --set l2_size=1536KiB", f"{ONCE} --set l2_size=1536KiB --bypass b,c", "--bypass b"),
    ("bypass", f"{SOUND} --bypass a", SOUND, "--bypass none"),
    (
        "same-address",
        "-m 128 -n 6144 -k 6144 --set memory_bandwidth=5TB/s",
        "-m 128 -n 6144 -k 6144 --set memory_bandwidth=5TB/s --set kernel.shuffle_k=true",
        "--set kernel.shuffle_k=true",
    ),
]


def checks_in(advice, section):
    return {entry["check"]: entry for entry in advice[section]}


def time_of(cli, command):
    """By `simulate`, wherever that can describe the kernel."""
    words = shlex.split(command)
    habits = {word: words[at + 1] for at, word in enumerate(words) if word in HABIT_FLAGS}
    if set(habits.values()) - {"none", "0,0,0"}:
        return cli.json(f"advise {command}")["baseline"]["time_us"]
    kept = [word for at, word in enumerate(words) if not {word, words[at - 1]} & set(HABIT_FLAGS)]
    return cli.json("simulate", *kept)["time_us"]


def test_every_check_has_a_pair():
    assert {pair[0] for pair in PAIRS} == set(CHECKS)


@pytest.mark.parametrize(("check", "faulty", "sound", "fix"), PAIRS)
def test_a_fault_is_found_and_its_flags_give_its_gain(cli, monkeypatch, check, faulty, sound, fix):
    monkeypatch.setattr(internals.advice, "CHECKS", {check: CHECKS[check]})
    monkeypatch.setattr(internals.advice, "_AGAIN", ())
    assert check in checks_in(cli.json(f"advise {sound}"), "sound")
    advice = cli.json(f"advise {faulty}")
    finding, before = checks_in(advice, "findings")[check], advice["baseline"]["time_us"]
    assert fix in finding["flags"]
    assert finding["gain"] >= 0.01
    assert finding["gain"] == 1 - time_of(cli, f"{faulty} {finding['flags']}") / before
    assert advice["gain"] == 1 - time_of(cli, f"{faulty} {advice['flags']}") / before


def test_a_sound_kernel_has_no_findings(cli):
    sound = f"{SOUND} --schedule row-major"
    advice = cli.json(f"advise {sound}")
    assert (advice["findings"], advice["flags"], advice["gain"]) == ([], "", 0)
    assert advice["baseline"]["time_us"] == cli.json(f"simulate {sound}")["time_us"]
    assert "No findings" in cli.text(f"advise {sound}")


def test_findings_are_listed_by_gain_and_mended_together(cli):
    faults = "--set kernel.buffers=1 --set kernel.block_dim=6 --lda 2049 --ldc 1537 --set kernel.tile_k=64"
    advice = cli.json(f"advise {SOUND} {faults}")
    gains = [finding["gain"] for finding in advice["findings"]]
    assert len(gains) >= 4
    assert gains == sorted(gains, reverse=True)
    assert advice["gain"] > gains[0]
    assert advice["changed"]["time_us"] == time_of(cli, f"{SOUND} {faults} {advice['flags']}")


@pytest.mark.parametrize(
    ("check", "flags"),
    [
        ("row-copies", f"{SOUND} --row-copies b --set row_copy_cycles=0"),
        ("alignment", f"{SOUND} --ldc 1537 --set partial_write_cost=0 --set requests_in_flight=none"),
        ("block-dim", f"{SOUND} --set kernel.block_dim=48"),
        ("bypass", "-m 1 -n 28672 -k 8192"),
    ],
)
@pytest.mark.slow
def test_what_the_model_cannot_price_has_no_gain(cli, check, flags):
    finding = checks_in(cli.json(f"advise {flags}"), "findings")[check]
    assert finding["gain"] is None
    assert "l2sim" in finding["message"]
    assert check not in checks_in(cli.json(f"advise {flags} {finding['flags']}"), "findings")


@pytest.mark.parametrize("flags", ["--offsets 0,64,0", "--tile 128x256x320"])
def test_misaligned_starts_are_found(cli, flags):
    finding = checks_in(cli.json(f"advise {SOUND} {flags}"), "findings")["alignment"]
    assert "alignment" in checks_in(cli.json(f"advise {SOUND} {flags} {finding['flags']}"), "sound")


def test_a_split_that_pays_is_harmless(cli):
    advice = cli.json("advise -m 128 -n 256 -k 24576 --split-k 4")
    assert checks_in(advice, "harmless")["partial-sums"]["gain"] < 0


def test_a_fault_that_another_hides_is_still_a_finding():
    gemm = Gemm(m=1536, n=1536, k=2048, out_dtype="int8")
    advice = l2sim.advise(gemm, separate=["partial-sums", "quantisation"])
    assert {"partial-sums", "quantisation"} <= {finding.check for finding in advice.findings} & set(
        advice.applied
    )
    assert advice.changed.time_us <= l2sim.tune(gemm).recommended.time_us


def test_the_price_of_each_pass_by_hand():
    soc = ROUND_CHIP.replace(launch_us=1, vector_pass_bytes_per_cycle=256, vector_step_cycles=0)
    gemm = Gemm(m=128, n=256, k=512, out_dtype="int8")
    fused, apart = (l2sim.advise(gemm, soc, separate=work).baseline for work in ("none", "quantisation"))
    # 128 KiB of fp32 are stored at 64 B a cycle; then, in a launch of their own, loaded at 128 and
    # passed over at 512.
    assert apart.time_us - fused.time_us == pytest.approx(1 + 2.048 + 1.024 + 0.256, abs=0.02)
    assert apart.operands["C"].written_bytes == 128 * 256 * (4 + 1)

    gemm = gemm.replace(out_dtype="fp32", bias=True)
    fused, apart, summed = (
        l2sim.advise(gemm, soc, separate=work).baseline for work in ("none", "bias", "partial-sums")
    )
    assert apart.time_us - fused.time_us == pytest.approx(1 + 1.024 + 0.256 + 2.048, abs=0.02)
    assert summed.operands["C"].written_bytes == 2 * fused.operands["C"].written_bytes  # two K panels


def test_both_event_engines_agree_on_passes_row_copies_and_offsets():
    gemm = Gemm(m=40, n=40, k=40, out_dtype="int8", bias=True)
    kernel = l2sim.load_kernel(
        tile="32x32x16", separate="partial-sums,bias,quantisation", row_copies="a", offsets="32,0,2"
    )
    event, simpy = (
        l2sim.simulate(gemm, ROUND_CHIP, kernel=kernel, engine=name, start="rotating")
        for name in ("event", "simpy")
    )
    assert (event.time_us, event.operands) == (simpy.time_us, simpy.operands)


@pytest.mark.parametrize("setting", [{"separate": "bias"}, {"row_copies": "b"}, {"offsets": "0,96,0"}])
@pytest.mark.slow
def test_what_advise_is_told_are_settings_of_a_kernel(setting):
    gemm, kernel = Gemm(m=256, n=512, k=512, bias=True), l2sim.load_kernel(**setting)
    result = l2sim.simulate(gemm, kernel=kernel)
    assert result.time_us > l2sim.simulate(gemm).time_us
    assert l2sim.advise(gemm, **setting).baseline == l2sim.advise(gemm, kernel=kernel).baseline == result
    assert l2sim.tune(gemm, kernel=kernel).recipe.time_us == result.time_us
    assert l2sim.simulate(gemm, kernel=kernel, cache="block").cache == "line"
    with pytest.raises(l2sim.InputError, match="engine is analytic, which does not model"):
        l2sim.simulate(gemm, kernel=kernel, engine="analytic")


@settings(max_examples=6)
@given(small_cases())
def test_any_kernel_gets_one_verdict_from_each_check(case):
    separate = "bias" if case["gemm"].bias else "none"
    advice = l2sim.advise(**case, separate=separate, workers=1)
    assert sorted(advice.to_frame()["check"]) == sorted(CHECKS)
    assert advice.gain >= max((finding.gain or 0 for finding in advice.findings), default=0) - 1e-12
    assert all(finding.gain is None or finding.gain < 0.01 for finding in advice.harmless)


def test_report_sets_the_baseline_beside_the_changed_kernel(cli, tmp_path):
    report = tmp_path / "advice.md"
    advice = cli.json(f"advise {SOUND} --set kernel.buffers=1 --report", report, "--set", "name=<b>|*x*\n#")
    text = report.read_text()
    before, after = (advice[which]["time_us"] for which in ("baseline", "changed"))
    assert f"| Time, us | {before:,.1f} | {after:,.1f} | {-advice['gain']:+.1%} |" in text
    assert "|  | Baseline | Changed | Difference |" in text
    assert "`--set kernel.buffers=2`" in text
    assert text.splitlines()[0].endswith(r"\<b\>\|\*x\* \#")


def test_progress_only_rises():
    heard = []
    kernel = l2sim.load_kernel(buffers=1)
    l2sim.advise(Gemm(m=1536, n=1536, k=512), kernel=kernel, workers=1, progress=lambda *at: heard.append(at))
    assert_counts_runs(heard)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--separate gelu", "separate is 'gelu'"),
        ("--separate quantisation", "fp16 to fp16 needs none"),
        ("--separate bias --engine analytic", "use the event engine"),
        ("--row-copies c", "row_copies is 'c'"),
        ("--offsets 64", "three items"),
        ("--offsets 0,-1,0", "offsets is '0,-1,0'"),
        ("--tile 256x256x256", "L0C"),
        ("--workers 0", "workers is 0"),
        ("--report no/such/folder/a.md", "cannot write"),
    ],
)
def test_bad_input(cli, flags, words):
    assert words in cli.error(f"advise {SOUND} {flags}")
