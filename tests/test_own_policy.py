"""A user's replacement policy, on both engines."""

import inspect

import numpy as np
import pytest

import l2sim
from l2sim import Gemm, InputError, Read

GEMM = Gemm(m=384, n=1280, k=1024)
CHIP = l2sim.load_soc(cores=3, l2_sets=80, l2_ways=24)


class Oldest:
    def __init__(self, sets, ways):
        self.used, self.clock = np.zeros((sets, ways), np.int64), 0

    def hit(self, set_index, way, line):
        self.clock += 1
        self.used[set_index, way] = self.clock

    def fill(self, set_index, way, line):
        self.hit(set_index, way, line)

    def victim(self, set_index):
        return self.used[set_index].argmin()


class HighestLine:
    def __init__(self, sets, ways):
        self.lines = {index: {} for index in range(sets)}

    def hit(self, set_index, way, line):
        assert self.lines[set_index][way] == line

    def fill(self, set_index, way, line):
        self.lines[set_index][way] = line

    def victim(self, set_index):
        return max(self.lines[set_index], key=self.lines[set_index].get)


def with_policy(policy, **options):
    return l2sim.simulate(GEMM, CHIP.replace(l2_replacement=policy), **options)


@pytest.mark.parametrize("engine", ["event", "simpy"])
def test_lru_written_by_a_user_is_lru(engine):
    by_user, built_in = with_policy(Oldest, engine=engine), with_policy("lru")
    assert (by_user.engine, by_user.time_us, by_user.operands) == (
        engine,
        built_in.time_us,
        built_in.operands,
    )
    assert by_user.operands != with_policy("fifo").operands


def test_what_numba_cannot_compile_runs_as_it_is_and_says_so():
    chip = CHIP.replace(l2_sets=1, l2_ways=3, l2_replacement=HighestLine)
    result = l2sim.replay([[Read(0, 4 * 512)] * 5], chip)
    # Lines 0 and 1 stay, and 2 and 3 evict each other. LRU would never hit.
    assert (result.engine, result.operands["data"].read_hits) == ("simpy", 8)
    assert "Numba cannot compile HighestLine" in result.notes[-1]


def test_a_policy_that_compiles_to_something_else_runs_as_it_is():
    class Fading(Oldest):
        def victim(self, set_index):
            self.clock += 0.5  # compiled, it stays an int
            return int(self.clock) % 16

    result = with_policy(Fading)
    assert result.engine == "simpy"
    assert "other victims once it is compiled" in result.notes[-1]


@pytest.mark.parametrize("engine", ["event", "simpy"])
def test_a_fault_late_in_the_run_is_named(engine):
    class Strays(Oldest):
        def victim(self, set_index):
            return 0 if set_index < 10 else 24

    with pytest.raises(InputError, match="the policy Strays"):
        with_policy(Strays, engine=engine)


def test_an_index_out_of_range_in_compiled_code_is_an_error():
    class TooFewSets(Oldest):
        def __init__(self, sets, ways):
            self.used, self.clock = np.zeros((sets - 1, ways), np.int64), 0

    with pytest.raises(InputError, match=r"the policy TooFewSets.* failed, or named no way"):
        with_policy(TooFewSets)


def test_a_class_without_the_methods_is_refused():
    with pytest.raises(InputError, match="hit, fill and victim"):
        CHIP.replace(l2_replacement=dict)


def test_an_edited_class_makes_another_chip():
    def chip_with(way):
        return CHIP.replace(l2_replacement=type("Mine", (Oldest,), {"victim": lambda self, set_index: way}))

    assert chip_with(0) == chip_with(0) != chip_with(1)


def test_a_flag_may_name_code_but_a_chips_file_may_not(cli, tmp_path):
    (code := tmp_path / "mine.py").write_text(inspect.getsource(HighestLine))
    line = "simulate -m 128 -n 512 -k 1024 --set l2_sets=16"
    assert cli.json(f"{line} --set", f"l2_replacement={code}:HighestLine")["engine"] == "simpy"
    assert "HighestLine" in cli.error(f"{line} --set", f"l2_replacement={code}:HighestLines")
    rows = cli.json("sweep -m 128 -n 512 -k 1024 --vary", f"l2_replacement=lru,{code}:HighestLine")["rows"]
    assert [row["l2_replacement"].partition("@")[0] for row in rows] == ["lru", "HighestLine"]
    code.write_text("raise SystemExit(7)")
    (chip := tmp_path / "chip.toml").write_text(f'extends = "910B2"\nl2_replacement = "{code}:HighestLine"\n')
    assert "not in a chip's file" in cli.error(f"{line} --soc", chip)


@pytest.mark.slow
def test_a_sweep_takes_it_to_its_workers():
    frame = l2sim.sweep(GEMM, {"l2_replacement": ["lru", HighestLine, "belady"]}, CHIP, workers=2).to_frame()
    assert list(frame.time_us) == [with_policy(name).time_us for name in ("lru", HighestLine, "belady")]
