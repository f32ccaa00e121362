"""Print a benchmark's stored table into the manual. A page calls `stored_tables.show(NAME)` through cog."""

from harness import read_result
from markdown_tables import print_table

from l2sim.base.version import MODEL_REVISION


def show(*names):
    """Print the tables results/NAME.csv. Each is followed by its command, unless the next has the same."""
    tables = [read_result(name) for name in names]
    following = [*(about for about, _, _ in tables[1:]), None]
    for (about, headers, rows), next_about in zip(tables, following, strict=True):
        print_table(headers, rows)
        if about != next_about:
            print(provenance(about), end="\n\n")


def provenance(about):
    text = f"From `{about['command']}`"
    text += f", on {about['machine']}." if "machine" in about else "."
    if (revision := int(about["model revision"])) != MODEL_REVISION:
        text += f" These figures are from revision {revision} of the model, which is now at {MODEL_REVISION}."
    return f"*{text}*"
