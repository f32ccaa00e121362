"""Compare the weights that l2sim finds in a language model with transformers' own count.

It tries every decoder that transformers can build from its defaults, and needs the `models` extra. Each model
is read from its config.json, and from the header of a checkpoint. The known differences have these causes:

- For git and phi4_multimodal, transformers' count includes vision and audio towers.
- For mamba, falcon_mamba, zamba, zaya and bert-generation, it includes convolutions, decay rates and biases.
- The defaults of deepseek_v2 do not say how many experts a token visits, so l2sim refuses them.
- In xlnet's checkpoint, the tensors of attention are not taken for weights. A note names them.
"""

import json
import logging
import tempfile
import warnings
from pathlib import Path

from harness import parser_for, report

import l2sim

TOLERANCE = 0.001


def _built(model_type: str):
    """None if it is no decoder, or if transformers cannot build it from its own defaults."""
    import torch
    import transformers

    try:
        config = transformers.CONFIG_MAPPING[model_type]()
        if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return None
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    except Exception:
        return None


def _error(source: Path, model) -> float | str:
    """Against all its parameters but the embeddings, with a tied head counted."""
    import torch

    modules = (module for module in model.modules() if not isinstance(module, torch.nn.Embedding))
    own = sum(parameter.numel() for module in modules for parameter in module.parameters(recurse=False))
    try:
        shapes = l2sim.load_shapes(source, tokens=1)
    except l2sim.InputError as error:
        return str(error).rpartition(": ")[2]
    return sum(s.count * s.gemm.n * s.gemm.k * len(s.gemm.groups.rows) for s in shapes) / own - 1


def main(argv=None) -> None:
    options = parser_for(__doc__).parse_args(argv)
    # These are imported late, so that --help works without the extra.
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    errors: dict[str, dict[str, float | str]] = {"config.json": {}, "checkpoint": {}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for model_type in ("llama", "mixtral") if options.small else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            if model := _built(model_type):
                model.config.to_json_file(folder / "config.json")
                saved = revert_weight_conversion(model, model.state_dict())
                entries = {name: {"dtype": "BF16", "shape": list(own.shape)} for name, own in saved.items()}
                header = json.dumps(entries).encode()
                (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
                errors["config.json"][model_type] = _error(folder / "config.json", model)
                errors["checkpoint"][model_type] = _error(folder, model)
    if not errors["checkpoint"]:
        raise SystemExit("transformers could not build any model")
    rows = []
    for source, by_type in errors.items():
        misses = {name: own for name, own in by_type.items() if isinstance(own, str) or abs(own) > TOLERANCE}
        rows.append((source, len(by_type), len(by_type) - len(misses)))
        for name, own in misses.items():
            print(f"{name}, from its {source}: {own if isinstance(own, str) else format(own, '+.2%')}")
    headers = ("Read from", "Models", f"Weights within {TOLERANCE:.1%} of transformers' count")
    report(options, "llm_weights", "llm_weights.py", headers, rows)


if __name__ == "__main__":
    main()
