"""Settings and problems are described in whole words, and nothing that is stored depends on the wording."""

import pytest
from internals import FAMILIES, plausible_boards, write_soc

import l2sim
from l2sim import Attention, StateUpdate

RECORDS = [l2sim.Gemm, l2sim.Soc, l2sim.Kernel, Attention, StateUpdate, *FAMILIES.values()]
DECODING = Attention(heads=16, batch=32, length=1, kv_length=4096, head_dim=576, value_dim=512, latent=True)


@pytest.mark.parametrize("record", [*RECORDS, type(DECODING.kernel)], ids=lambda record: record.__name__)
def test_every_meaning_is_a_sentence(record):
    for spec in record.settings().values():
        for meaning in (spec.meaning, *dict(spec.kind.meanings).values()):
            assert meaning[0].isupper()
            assert meaning.endswith(".")


def test_the_manual_has_a_place_for_every_chip_setting_and_a_source_for_every_order():
    assert all(spec.group for spec in l2sim.Soc.settings().values())
    assert all(family.sources for family in FAMILIES.values())


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (
            DECODING,
            "32 requests decoding with 4,096 tokens of context; "
            "16 query heads share one KV head of 576 (MLA); fp16",
        ),
        (
            Attention(heads=8, length=[77, 900], kv_length=2048, window=128, sinks=4, kv_dtype="int8"),
            "2 requests in a causal prefill of 77 to 900 tokens with 2,048 tokens of context; "
            "8 heads of 128; each token sees a window of 128 and the first 4 tokens; "
            "fp16 with the KV cache in int8",
        ),
        (
            StateUpdate(heads=32, key_heads=16, key_dim=128, value_dim=64, length=[1] * 16),
            "a state update for 16 requests decoding; 32 heads with a state of 128 x 64 in fp32",
        ),
    ],
    ids=["decoding", "prefill", "state"],
)
def test_work_is_described_in_words(work, words):
    assert str(work) == words


def test_a_saved_chip_keeps_its_plausible_boards_when_a_page_of_the_manual_moves(tmp_path):
    preset, path, moved = l2sim.load_soc("910B4"), tmp_path / "saved.toml", tmp_path / "moved.toml"
    write_soc(path, preset)
    moved.write_text(path.read_text().replace("(docs/", "(docs/elsewhere/"))
    assert moved.read_text() != path.read_text()
    assert plausible_boards(l2sim.load_soc(moved)) == plausible_boards(preset)


@pytest.mark.parametrize(
    "work", [Attention(heads=2, length=128), StateUpdate(heads=2, key_heads=2, key_dim=16, value_dim=16)]
)
def test_a_checkpoint_is_resumed_after_the_description_of_its_work_is_reworded(work, tmp_path, monkeypatch):
    path = tmp_path / "saved"
    l2sim.sweep(work, {"cores": [2]}, checkpoint=path, workers=1)
    before = path.read_bytes()
    monkeypatch.setattr(type(work), "__str__", lambda _: "other words")
    l2sim.sweep(work, {"cores": [2]}, checkpoint=path, workers=1)
    assert path.read_bytes() == before
    with pytest.raises(l2sim.InputError, match="another study"):
        l2sim.sweep(work.replace(heads=4), {"cores": [2]}, checkpoint=path, workers=1)
