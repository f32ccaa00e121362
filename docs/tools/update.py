"""Renew the generated parts of the manual, and the output that its examples print.

Give the pages to renew, or none for all of them. Afterwards, read the prose around each output that has
changed, because the prose may quote it.
"""

import argparse
import sys
from pathlib import Path

from cogapp import Cog
from examples import PAGES, ROOT, run_page


def generate(pages, check):
    """Run the generators between the pages' cog markers. Return cog's exit status."""
    advice = "Run `python docs/tools/update.py` to renew them."
    action = ["--check", "--diff", "--check-fail-msg", advice] if check else ["-r"]
    options = ["-P", "-U", "-n", "utf-8", "--verbosity", "1", "-I", str(ROOT / "benchmarks")]
    return Cog().main(["cog", *action, *options, *map(str, pages)])


def renew_outputs(page):
    text = page.read_text(encoding="utf-8")
    # Working from the end keeps the positions of the earlier outputs valid.
    for output in reversed(run_page(page)):
        if not output.is_current:
            text = text[: output.start] + output.printed + text[output.end :]
            page.write_text(text, encoding="utf-8")
            print(f"Renewed an output in {page.relative_to(ROOT)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=lambda name: Path(name).resolve())
    parser.add_argument("--check", action="store_true", help="only check that no generated part is stale")
    arguments = parser.parse_args()
    pages = arguments.pages or PAGES
    status = generate(pages, arguments.check)
    if not (status or arguments.check):
        for page in pages:
            renew_outputs(page)
    return status


if __name__ == "__main__":
    sys.exit(main())
