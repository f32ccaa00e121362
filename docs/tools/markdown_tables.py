"""Printing a Markdown table, for the generated parts of the manual."""


def print_table(headers, rows):
    """Print a table, with a blank line on either side so that every Markdown reader recognises it."""
    print()
    for row in (headers, ["---"] * len(headers), *rows):
        print("|", " | ".join(" ".join(str(cell).split()).replace("|", "\\|") for cell in row), "|")
    print()
