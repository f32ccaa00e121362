"""The phrases that several screens share."""

_UNITS = {
    "cube": "the cube",
    "mte1": "MTE1 (copies from L1 to L0)",
    "mte2": "MTE2 (loads into L1)",
    "fixpipe": "Fixpipe (stores of results)",
    "memory": "the memory",
    "vector": "the vector unit",
    "vector_load": "the vector cores' load pipe",
    "vector_store": "the vector cores' store pipe",
}
# The figures are rounded from docs/reference/accuracy.md and docs/explanations/limits.md.
_SIMULATED = (
    "These times are simulated. On published times from Ascend boards the model is off by about 10% on "
    "average, and it may be further off for a chip or a kind of work that nobody has measured."
)
_ANALYTIC = "The analytic engine only estimates, and can be off by 25% more where the data barely fit L2."


def unit_in_words(bottleneck: str) -> str:
    """Return the words that complete "The busiest unit is ..." for a Result's `bottleneck`."""
    return _UNITS.get(bottleneck, bottleneck)


def how_sure_of_study(engine: str) -> str:
    """Return the sentences that say how far the times of `sweep` or `size` can be trusted."""
    return f"{_SIMULATED} {_ANALYTIC}" if engine == "analytic" else _SIMULATED


def sentences(*parts: str | None) -> str:
    """Join the parts that are not empty into a paragraph."""
    return " ".join(filter(None, parts))
