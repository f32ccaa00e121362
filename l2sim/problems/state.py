"""`StateUpdate`: a layer of linear attention or Mamba, which keeps a fixed-size state in place of K and V.

The launch follows vllm-ascend's RecurrentGatedDeltaRule. It reads each request's state, passes over it on the
vector cores, and writes it back to memory, so its time does not depend on the context. A prefill makes those
passes once for each chunk of tokens. The products within the chunks are not timed, so the time of a prefill
is a lower bound. l2sim/workloads/state.py has the counts. No published measurement tests them.
"""

from dataclasses import dataclass

from l2sim.base.errors import InputError
from l2sim.base.settings.fields import Settings, setting
from l2sim.base.settings.units import counted
from l2sim.base.settings.values import either, integer, several
from l2sim.problems.attention import MAX_BATCH, MAX_TOKENS, tokens_in_words
from l2sim.problems.dtypes import DTYPES, one_of

_COUNT = integer(1, 4096)
_TOKENS = integer(1, MAX_TOKENS)
_FLOAT = one_of(("fp16", "bf16", "fp32"))


@dataclass(frozen=True, kw_only=True)
class StateUpdate(Settings):
    """One launch that reads each sequence's state, passes its new tokens through it, and writes it back.

    For example, `StateUpdate(heads=32, key_heads=16, key_dim=128, value_dim=128, length=[1] * 16)` decodes
    one token for each of 16 requests. Each head's state is a matrix of `key_dim` x `value_dim`. In Mamba's
    terms, `key_dim` is the size of the state, and `key_heads` is the number of groups.

    docs/reference/settings.md describes each setting.

    Attributes:
        length: The new tokens of one sequence, or a list with a count for each sequence of a batch.

    Raises:
        InputError: A setting is out of range, or `length` lists no sequences or too many.
    """

    heads: int = setting(
        _COUNT, "The number of heads. Each has a state, which is a matrix of `key_dim` by `value_dim`."
    )
    key_heads: int = setting(
        _COUNT,
        "The number of heads of the queries and keys, which Mamba calls groups. Several of `heads` may "
        "share one.",
    )
    key_dim: int = setting(_COUNT, "The elements in a query or a key, which Mamba calls the state size.")
    value_dim: int = setting(_COUNT, "The elements in a value.")
    length: int | tuple[int, ...] = setting(
        either(_TOKENS, several(_TOKENS)),
        "The new tokens of one request, or a list with a count for each request.",
        1,
    )
    conv_kernel: int = setting(
        integer(1, 64),
        "The tokens that the convolution before the update spans. With 4, the state also holds the last "
        "three tokens' inputs.",
        1,
    )
    dtype: str = setting(
        _FLOAT, "The type of the inputs, of the output and of the convolution's state.", "bf16"
    )
    state_dtype: str = setting(_FLOAT, "The type of the state's matrices.", "fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.lengths) <= MAX_BATCH:
            raise InputError(f"length lists {len(self.lengths):,} sequences; it must list 1 to {MAX_BATCH:,}")

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.length if isinstance(self.length, tuple) else (self.length,)

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].bits // 8

    @property
    def input_bytes(self) -> int:
        """The size of one token's queries, keys and values."""
        return (2 * self.key_heads * self.key_dim + self.heads * self.value_dim) * self.element_bytes

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state: its matrices, and the last inputs that the convolution needs."""
        matrix_bytes = self.key_dim * self.value_dim * DTYPES[self.state_dtype].bits // 8
        return self.heads * matrix_bytes + (self.conv_kernel - 1) * self.input_bytes

    def __str__(self) -> str:
        requests = counted(len(self.lengths), "request")
        work = "decoding" if max(self.lengths) == 1 else f"in a prefill of {tokens_in_words(self.lengths)}"
        states = f"{counted(self.heads, 'head')} with a state of {self.key_dim} x {self.value_dim}"
        return f"a state update for {requests} {work}; {states} in {self.state_dtype}"
