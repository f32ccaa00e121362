"""Which kernel CANN's FusedInferAttentionScore runs for a call, and with what tiles.

The kernels are presets in models/attention/:

    cann-tnd       On A2 and A3, GQA in the TND layout, with heads of one size up to 256.
    cann-general   Any other call on A2 and A3.
    cann-950       Every call on the 950.
    cann-sparse    On A2 and A3, vllm-ascend's kernels for selected or compressed tokens, and for a window
                   over MLA's latents.

The layout is TND if K and V are paged or the sequences are unequal, and otherwise BSND. The choice matters
most for short sequences. `cann-general` makes one task of all the heads that share K and V, and starts a
core's next task while the last one drains. `cann-tnd` does neither in a prefill.

The rules come from CANN's ops-transformer, as mirrored in ChunnX/ops-transformer:

    fused_infer_attention_score_tiling_v3.cpp
    split_core.cpp
    arch22/fia_tiling_nonquant.cpp
    arch35/fused_infer_attention_score_tiling_impl.cpp
    arch35/flash_attention_noquant_block_cube.h
    arch35/flash_attention_noquant_block_vec_base.h

They differ between versions, and l2sim follows those that the measured times bear out. Later versions also
send TND without GQA to `cann-tnd`, and on the 950 they share a task among heads of 128 at any length.

CANN has separate kernels for MLA, for quantised types, and for decoding with heads of 256 without GQA. The
general kernel stands in for them. It also stands in for a plainer variant that A2 runs for heads of 512,
which loads K and V again for each 256 rows.
"""

from l2sim.hardware import Soc
from l2sim.problems import align, ceil_div
from l2sim.problems.attention import Attention, AttentionKernel, load_attention_kernel

_WIDEST_TND_HEAD = 256
_WIDEST_HEAD_IN_UB = 256  # On the 950, the running sum of a wider output does not stay in UB.
_SUMS_IN_A_CHUNK = 2 * 8192  # A running sum of no more elements stays in UB, however wide it is.
_WIDEST_TRANSPOSED_HEAD = 256
_SHORT_QUERY = 16  # tokens
_SCORES_IN_A_STEP = 512 * 512
_L2_MULTIPLE_TO_BYPASS = 1.2


def with_cann_kernel(work: Attention, soc: Soc) -> Attention:
    """Return the work with the kernel that CANN would choose, or unchanged if its kernel is a fixed one.

    Settings that the user has stated keep their values.
    """
    given = work.kernel
    if not given.chosen_by:
        return work
    stated = {key: getattr(given, key) for key in given.stated}
    # Unequal sequences need TND, and vllm-ascend passes paged ones that way too.
    is_packed = work.page_size or len(set(zip(work.lengths, work.kv_lengths, strict=True))) > 1
    layout = stated.get("layout", "tnd" if is_packed else given.layout)
    if work.indexer or work.top_k or work.compression or (work.latent and work.window):
        kernel = _of_vllm_ascend(work, soc)
    elif soc.direct_vector_path:
        kernel = _on_the_950(work, soc)
    elif layout == "tnd" and _suits_tnd_kernel(work):
        kernel = load_attention_kernel("cann-tnd")
    else:
        kernel = _general(work, layout, soc)
    settings = kernel.to_dict() | {"layout": layout} | stated
    # The step and the slots that CANN chose must grow if the user's other settings need more.
    settings["kv_step"] = align(settings["kv_step"], settings["kv_block"])
    settings["slots"] = max(settings["slots"], (settings["lead"] + 1) * settings["burst"])
    return work.replace(kernel=settings)


def _of_vllm_ascend(work: Attention, soc: Soc) -> AttentionKernel:
    """Return vllm-ascend's own kernel, for a call that FusedInferAttentionScore does not serve.

    Sparse attention has one kernel and LightningIndexer another, which has the tiles of the general kernel
    and no mask. On the 950, the kernel that was fitted there stands in for both, but keeps their division
    into tasks.
    """
    if soc.direct_vector_path:
        kernel = load_attention_kernel("cann-950").replace(merges_group=True, one_token=not work.indexer)
    else:
        kernel = load_attention_kernel("cann-general" if work.indexer else "cann-sparse")
    if work.indexer:
        return kernel.replace(whole_steps=False, mask_table=False, mask_cycles=0, kv_splits="balanced")
    # The kernels for latent attention never cut K and V. The one for GQA, in Triton, does so in decoding.
    return kernel.replace(kv_splits=1 if work.latent else "auto")


def _suits_tnd_kernel(work: Attention) -> bool:
    return work.group > 1 and not work.latent and work.head_dim == work.output_dim <= _WIDEST_TND_HEAD


def _general(work: Attention, layout: str, soc: Soc) -> AttentionKernel:
    """Return the general kernel of A2 and A3.

    Short queries take longer steps along K and V, unless the layout is TND. In decoding, K and V bypass L2 if
    they are larger than it by a margin, or if they are contiguous.
    """
    kernel, length = load_attention_kernel("cann-general"), int(work.lengths.max())
    if work.latent:
        return kernel
    if length <= _SHORT_QUERY and layout != "tnd":
        halvings = min(work.group // 5, 2)
        step = 1024 if work.causal and length > 1 else 8192 >> halvings
        needed = max(kernel.kv_step, 1 << (int(work.kv_lengths.max()) - 1).bit_length())
        step = min(step, needed)
        kernel = kernel.replace(kv_step=step, tile_m=_SCORES_IN_A_STEP // step)
    sizes = work.distinct_bytes()
    is_large = sizes["K"] + sizes["V"] >= _L2_MULTIPLE_TO_BYPASS * soc.l2_size_bytes
    is_contiguous = layout == "bnsd" and not work.page_size
    return kernel.replace(bypasses_kv=length == 1 and work.group <= 64 and (is_large or is_contiguous))


def _on_the_950(work: Attention, soc: Soc) -> AttentionKernel:
    """Return the 950's kernel.

    The query heads of one KV head share a task only if they have few rows together. Short queries take a tile
    half as tall. Without a mask, a full tile of heads up to 256 wide is computed transposed, and so costs as
    much as if it had all its rows.
    """
    length, kernel = int(work.lengths.max()), load_attention_kernel("cann-950")
    has_few_rows = length * work.group < 64
    if work.output_dim <= 128:
        is_flat = has_few_rows or (length <= 64 and work.kv_lengths.max() > 128)
    else:
        is_flat = has_few_rows and length > 1 and work.output_dim <= 256
    if is_flat:
        kernel = kernel.replace(tile="64x256")
    elif work.latent:
        kernel = kernel.replace(tile_m=64)
    merges_group = has_few_rows or length == 1 or work.latent
    rows = min(kernel.tile_m, length * (work.group if merges_group else 1))
    is_wide = work.output_dim > _WIDEST_HEAD_IN_UB and not work.latent
    is_masked = work.causal and length > 1
    return kernel.replace(
        merges_group=merges_group,
        whole_tiles=not (is_flat or is_masked or work.latent) and work.head_dim <= _WIDEST_TRANSPOSED_HEAD,
        spills_output=is_wide and rows * work.output_dim > _SUMS_IN_A_CHUNK,
        kv_splits=_splits_on_the_950(work, soc),
    )


def _splits_on_the_950(work: Attention, soc: Soc) -> int | str:
    """Return the parts into which flash-decoding cuts K and V.

    Heads of 128 and MLA have newer kernels, which give idle cores a part each. Other calls are cut only if
    they decode 64 or more heads for each of K and V, and would leave most cores idle.
    """
    if work.latent or work.head_dim == work.output_dim == 128:
        return "auto"
    tasks, tokens = len(work.lengths) * work.key_heads * ceil_div(work.group, 64), int(work.kv_lengths.max())
    if work.lengths.max() > 1 or work.group < 64 or tasks >= 0.4 * soc.cores or tokens < 2048:
        return 1
    return min(soc.cores // tasks, tokens // 256)
