"""The manual's examples run and print what it shows, and its links and paths lead somewhere.

docs/tools/examples.py says how a page's examples are run. .ci/run checks the generated parts.
"""

import re
import shlex

import pytest
from examples import BLOCK, PAGES, ROOT, Output, commands_in, is_example, run_page

OTHER_PAGES = [ROOT / "CHANGELOG.md", ROOT / "validation/README.md", ROOT / "tests/vectors/README.md"]


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_print_what_the_page_shows(page):
    if "import triton" in page.read_text(encoding="utf-8"):
        pytest.importorskip("triton", reason=".ci/run runs this page again once it has installed Triton.")
    for output in run_page(page):
        if not output.is_current:
            assert output.shown == output.printed, "Run `python docs/tools/update.py`, and reread the prose."


@pytest.mark.parametrize(
    ("shown", "is_current"),
    [("a\nb\nc\n", True), ("a\n...\n", True), ("a\nb\n", False), ("c\n...\na\n", False), ("", False)],
)
def test_shown_output_must_be_whole_unless_it_has_dots(shown, is_current):
    assert Output(0, 0, shown, "a\nb\nc\n").is_current == is_current


def test_a_stale_output_and_a_failing_command_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```console\n$ l2sim --version\nl2sim 0.0\n```\n")
    assert [output.is_current for output in run_page(page)] == [False]
    page.write_text("```sh\nl2sim simulate -m 0\n```\n")
    with pytest.raises(RuntimeError, match="status 2"):
        run_page(page)


def test_ci_runs_the_commands_that_are_not_examples():
    """.ci/run runs the README's `pip install` lines, and test_benchmarks.py runs each benchmark."""

    def commands(page):
        scripts = (text for language, _, text in blocks_of(page) if language == "sh")
        return {
            shlex.join(words) for script in scripts for words in commands_in(script) if not is_example(words)
        }

    ci = (ROOT / ".ci/run").read_text(encoding="utf-8")
    others = set().union(*map(commands, PAGES)) - commands(ROOT / "README.md") - {".ci/run"}
    assert not [command for command in others if command not in ci and "python benchmarks/" not in command]


def test_every_block_has_a_language_that_the_examples_know():
    languages = {language for page in PAGES for language, _, _ in blocks_of(page)}
    assert languages <= {"sh", "console", "python", "text", "csv", "toml", "json", "cpp"}


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def files_in(folders, suffixes):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in suffixes]


def exists(path, anchor):
    """Return whether the file is there and, if an anchor is given, has a heading of that name."""
    if not (anchor and path.exists()):
        return path.exists()
    titles = re.findall(r"^#+ (.*)", prose_of(path), flags=re.MULTILINE)
    return anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    broken = [(path, anchor) for path, anchor in links if not exists(page.parent / (path or page), anchor)]
    assert not broken


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    linked = re.findall(r"\]\(([\w/-]+\.md)", (docs / "index.md").read_text(encoding="utf-8"))
    assert {docs / path for path in ("index.md", *linked)} == set(docs.rglob("*.md"))


def test_pages_that_the_source_names_exist():
    folders = ["l2sim", "kernels", "models", "benchmarks", "notebooks"]
    named = {
        (name_of(source), page, anchor)
        for source in files_in(folders, {".py", ".toml", ".ipynb"})
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", source.read_text(encoding="utf-8"))
    }
    assert named
    assert not [(source, page, anchor) for source, page, anchor in named if not exists(ROOT / page, anchor)]


def test_code_that_the_manual_names_exists():
    """A path may leave out the folders above it, which the text around it gives."""
    folders = ["l2sim", "kernels", "models", "validation", "benchmarks", "notebooks", "tests", "docs"]
    files = files_in(folders, {".py", ".toml", ".csv"})
    known = [*(path.as_posix() for path in files), *(f"{path.parent.as_posix()}/" for path in files)]
    named = {
        (name_of(page), path)
        for page in PAGES
        for path in re.findall(
            r"`(?:python )?([a-z][a-z_/]*(?:\w\.py|/))[` ]", page.read_text(encoding="utf-8")
        )
        if path not in [title for _, title, _ in blocks_of(page)]
    }
    assert named
    assert not [(page, path) for page, path in named if not any(full.endswith(f"/{path}") for full in known)]


def test_a_studys_screen_quotes_the_error_that_the_manual_gives(cli):
    accuracy = (ROOT / "docs/reference/accuracy.md").read_text(encoding="utf-8")
    error = float(re.search(r"the mean error averages ([\d.]+)%", accuracy)[1])
    screen = cli.text("sweep -m 256 -n 256 -k 256 --vary cores=2,4")
    assert f"off by about {error:.0f}% on average" in " ".join(screen.split())
