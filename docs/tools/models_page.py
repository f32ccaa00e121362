"""The generated tables of docs/reference/models.md."""

from collections import defaultdict

from markdown_tables import print_table

from l2sim.base.files.text import parse_toml
from l2sim.base.settings.presets import FORMAT_VERSION, bundled
from l2sim.problems.llms.quantisation import _SCHEME_NAMES
from l2sim.problems.llms.serving import SCHEMES


def bundled_models():
    rows = []
    for name, text in sorted(bundled("llms").items()):
        model = parse_toml(text, name, FORMAT_VERSION)
        sizes = model["num_hidden_layers"], f"{model['hidden_size']:,}", model.get("num_experts", "none")
        rows.append((f"`{name}`", *sizes, model["source"].partition(",")[0]))
    print_table(("Name", "Layers", "Hidden size", "Experts", "Source of the dimensions"), rows)


def model_types():
    by_layers = defaultdict(list)
    for name, family in parse_toml(bundled(".")["llm_families"], "llm_families", FORMAT_VERSION).items():
        by_layers[family["layers"]] += [name, *family.get("also", ())]
    print_table(
        ("Kind of layer", "`model_type`, or the name of the architecture"),
        [
            (layers, ", ".join(f"`{name}`" for name in sorted(names, key=str.lower)))
            for layers, names in sorted(by_layers.items())
        ],
    )


def schemes():
    rows = []
    for name, scheme in SCHEMES.items():
        precisions = [precision for precision, named in _SCHEME_NAMES.items() if named == name]
        weights = " or ".join(precision.weights for precision in precisions)
        rows.append(
            (f"`{name}`", weights, precisions[0].activations or "16 bits", *(f"`{x}`" for x in scheme))
        )
    print_table(("Scheme", "Weights", "Activations", "`dtype`", "Layout of B", "Layout for experts"), rows)
