"""Execute the notebooks, and fail if a cell does: python notebooks/run.py [--save] [NOTEBOOK ...]"""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

_CELL_SECONDS = 600


def execute(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=_CELL_SECONDS, record_timing=False).execute()
    if save:
        # Notices on standard error, and the interpreter's details, belong to the machine that ran it.
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        notebook.metadata["language_info"] = {"name": "python"}
        nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all")
    parser.add_argument("--save", action="store_true", help="keep the new outputs")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        began = time.perf_counter()
        execute(path, arguments.save)
        print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
