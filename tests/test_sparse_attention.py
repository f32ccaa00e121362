"""Attention that sees only part of its context, an indexer, a quantised cache, and a recurrent state."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import DEFAULT_KERNEL, K, case_for
from support import ROUND_CHIP

import l2sim
from l2sim import Attention, InputError, StateUpdate

KIB = 1024
DECODING = Attention(heads=8, kv_heads=2, length=1, kv_length=5000, batch=4, page_size=128)
SELECTING = Attention(heads=16, length=1, kv_length=8192, batch=2, head_dim=576, value_dim=512, latent=True)
_SIZE = st.integers(1, 300)
FIXED_SIGHTS = st.one_of(
    st.fixed_dictionaries({"window": _SIZE}, optional={"sinks": _SIZE}),
    st.fixed_dictionaries({"chunk": _SIZE}),
    st.fixed_dictionaries({"compression": st.integers(1, 9)}, optional={"window": _SIZE}),
)
SIGHTS = FIXED_SIGHTS | st.one_of(
    st.fixed_dictionaries({"top_k": _SIZE}),
    st.fixed_dictionaries({"compression": st.integers(1, 9), "top_k": _SIZE}, optional={"window": _SIZE}),
)
KERNELS = st.sampled_from(["cann", "cann-tnd", "cann-general", "catlass", "pto", "cann-sparse"])


def seen_by(token, window=0, sinks=0, chunk=0, compression=0, top_k=0):
    """Return the tokens and the compressed entries that one token sees, written out one by one."""
    earlier = range(token + 1)
    if compression:
        entries = [entry for entry in earlier if (entry + 1) * compression <= token + 1]
        return {other for other in earlier if token - other < window}, set(entries[: top_k or None])
    if window:
        return {other for other in earlier if token - other < window or other < sinks}, set()
    if chunk:
        return {other for other in earlier if other // chunk == token // chunk}, set()
    return set(earlier[:top_k]), set()


@settings(max_examples=60, deadline=None)
@given(SIGHTS, st.integers(1, 200), st.integers(0, 400))
def test_flops_and_bytes_equal_a_count_of_every_pair(sight, length, cached):
    work = Attention(heads=1, length=length, kv_length=length + cached, head_dim=16, **sight)
    tokens, entries = zip(*(seen_by(token, **sight) for token in range(cached, cached + length)), strict=True)
    assert work.flops == 2 * (16 + 16) * sum(map(len, tokens + entries))
    assert work.distinct_bytes()["K"] == 32 * (len(set().union(*tokens)) + len(set().union(*entries)))


def rows_of_k_loaded(work):
    """Return the rows of K that the Program loads, for one head of one sequence."""
    program = case_for(work, ROUND_CHIP, None, DEFAULT_KERNEL).launches("cold").measured[0]
    phase, rows = program.phases[0], set()
    ends = np.append(phase.shapes["first_load"][1:], len(phase.transfers))
    for shape, bases in zip(phase.items["shape_index"], phase.bases, strict=True):
        transfers = phase.transfers[phase.shapes["first_load"][shape] : ends[shape]]
        for load in transfers[transfers["operand"] == K]:
            first = (bases[K] + load["offset"] - program.addresses[K]) // 32
            rows.update(range(first, first + load["row_bytes"] // 32))
    return rows


@settings(max_examples=80, deadline=None)
@given(FIXED_SIGHTS, KERNELS, st.just(1) | st.integers(1, 300), st.integers(0, 900), st.integers(1, 3))
def test_a_kernel_loads_all_that_is_seen_and_in_decoding_nothing_else(sight, kernel, length, cached, parts):
    work = Attention(heads=1, length=length, kv_length=length + cached, head_dim=16, kernel=kernel, **sight)
    tokens, entries = zip(*(seen_by(token, **sight) for token in range(cached, cached + length)), strict=True)
    # The compressed entries come first, and fill whole blocks.
    first_token = -(-((length + cached) // sight.get("compression", 2**30)) // 128) * 128
    seen = set().union(*entries) | {first_token + token for token in set().union(*tokens)}
    loaded = rows_of_k_loaded(work.replace(kv_splits=parts))
    assert loaded == seen if length == 1 and seen else loaded >= seen


@settings(max_examples=15, deadline=None)
@given(SIGHTS, KERNELS, st.sampled_from([1, 40]), st.booleans(), st.sampled_from(["910B4", "950PR_9589"]))
def test_both_event_engines_agree_and_never_beat_the_bound(sight, kernel, length, latent, soc):
    work = Attention(heads=4, kv_heads=1, length=length, kv_length=700, latent=latent, kernel=kernel, **sight)
    compiled, plain = (l2sim.simulate(work, soc, engine=engine) for engine in ("event", "simpy"))
    assert (compiled.time_us, compiled.operands) == (plain.time_us, plain.operands)
    assert compiled.memory_read_bytes >= compiled.traffic_bound_bytes
    assert compiled.padded_flops >= compiled.flops


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"window": 1000}, 1000),
        ({"window": 1000, "sinks": 4}, 1004),
        ({"chunk": 2048}, 5000 - 4096),
        ({"top_k": 512, "top_k_block": 128}, 512),
        ({"window": 128, "compression": 128}, 128 + 39),
        ({"window": 128, "compression": 4, "top_k": 512}, 128 + 512),
    ],
)
def test_decoding_fetches_only_what_it_sees(changes, tokens):
    result = l2sim.simulate(DECODING.replace(**changes))
    fetched = [result.operands[name].memory_read_bytes for name in "KV"]
    assert fetched == [4 * tokens * 2 * 128 * 2] * 2


def test_a_quantised_cache_halves_the_bytes_of_k_and_v_alone():
    whole, quantised = (l2sim.simulate(DECODING.replace(kv_dtype=own)) for own in (None, "int8"))
    ratios = [quantised.operands[name].read_bytes / whole.operands[name].read_bytes for name in "QKVSP"]
    assert ratios == [1, 0.5, 0.5, 1, 1]
    assert quantised.high_us == 2 * quantised.time_us  # No measurement backs it.


def test_a_window_as_long_as_the_context_changes_nothing():
    causal = Attention(heads=4, kv_heads=2, length=1024, causal=True)
    assert l2sim.simulate(causal.replace(causal=False, window=1024)).cycles == l2sim.simulate(causal).cycles


def test_a_windowed_prefill_takes_time_in_proportion_to_its_length():
    short, long = (
        l2sim.simulate(Attention(heads=8, kv_heads=2, length=length, window=512)).cycles
        for length in (8192, 16384)
    )
    assert long / short == pytest.approx(2, rel=0.1)


def test_selected_latents_are_gathered_through_l2_unless_they_come_in_blocks():
    scattered, blocks = (l2sim.simulate(SELECTING.replace(top_k=2048, top_k_block=n)) for n in (1, 128))
    gathered, size_bytes = scattered.operands["gathered_KV"], 2 * 2048 * 576 * 2
    assert (gathered.written_bytes, gathered.read_bytes, gathered.memory_read_bytes) == (
        size_bytes,
        size_bytes,
        0,
    )
    assert scattered.operands["K"].memory_read_bytes == size_bytes
    assert scattered.block_dim == 2  # A task is one token, and is never cut.
    assert "gathered_KV" not in blocks.operands


def test_an_indexer_scores_every_key_and_has_no_values():
    work = Attention(heads=64, length=1, kv_length=4096, batch=3, indexer=True)
    result = l2sim.simulate(work)
    assert result.flops == 2 * 3 * 64 * 4096 * 128
    assert result.operands["K"].memory_read_bytes == 3 * 4096 * 256
    assert result.operands["S"].written_bytes == 3 * 64 * 4096 * 4
    assert not {"V", "P", "partial_O"} & result.operands.keys()
    assert l2sim.simulate(work, engine="simpy").time_us == result.time_us
    compressed = l2sim.simulate(work.replace(compression=4, dtype="int8")).operands
    assert (compressed["K"].memory_read_bytes, compressed["S"].written_bytes) == (
        3 * 1024 * 128,
        3 * 1024 * 4,
    )


def test_a_state_is_read_and_written_once_however_many_tokens_pass():
    """Each of 8 heads has 128 x 128 x 4 B. The convolution keeps 3 tokens of (2 x 4 + 8) x 128 x 2 B."""
    work = StateUpdate(heads=8, key_heads=4, key_dim=128, value_dim=128, conv_kernel=4, length=[1, 1, 200])
    result = l2sim.simulate(work)
    state = result.operands["state"]
    assert state.memory_read_bytes == state.memory_write_bytes == 3 * (512 + 12) * KIB
    assert result.operands["state_input"].read_bytes == 202 * 4 * KIB
    assert result.operands["state_output"].written_bytes == 202 * 2 * KIB
    assert l2sim.simulate(work, engine="simpy").time_us == result.time_us


def test_a_large_state_takes_the_time_of_its_bytes():
    soc = l2sim.load_soc()
    work = StateUpdate(heads=32, key_heads=16, key_dim=128, value_dim=128, length=[1] * 64)
    floor_us = 2 * 64 * work.state_bytes / soc.memory_bandwidth_bytes_per_s * 1e6
    assert floor_us < l2sim.simulate(work, soc).time_us < 1.3 * floor_us


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sinks=4", "give window too"),
        ("window=64,chunk=64", "window and chunk do not go together"),
        ("window=64,top_k=64", "window and top_k do not go together"),
        ("window=0", "window"),
        ("indexer=true,kv_heads=2", "indexer is true"),
        ("window=64,kv_length=100", "kv_length must be at least length"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(text, words):
    with pytest.raises(InputError, match=words):
        Attention.parse(f"heads=2,length=128,{text}")
