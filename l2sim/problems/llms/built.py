"""Gets a model's weights by having transformers build it on the meta device, where they take no memory.

This is the source for a config whose family l2sim does not know.

benchmarks/llm_weights.py tries it on every decoder that transformers can build from its defaults. Where the
total of the weights differs from transformers' count of parameters, the usual cause is that the count
includes vision or audio towers, convolutions or biases.
"""

import inspect
import logging
import re
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from l2sim.base.settings.values import integer
from l2sim.problems.llms.config import MAX_LAYERS, Config
from l2sim.problems.llms.tensors import NO_WEIGHT, NOT_LANGUAGE, Weight
from l2sim.problems.llms.unread import account_for_weights

# Keys with these words would have transformers fetch code, or load a library for quantised weights.
_UNSAFE_KEYS = ("auto_map", "quantization_config", "implementation", "kernel_config")
# l2sim reads these keys itself, so it takes transformers' defaults for them and for those that match below.
_NEEDED = ("hidden_size", "vocab_size", "num_attention_heads", "num_experts", "num_experts_per_tok")
_OF_MIXERS = re.compile(r"^(sliding_window|attention_chunk_size|mamba_\w+|linear_\w+|index_\w+)$")


class CannotBuild(Exception):
    """transformers gave no model. The message completes a sentence that ends "... and transformers"."""


def built_weights(config: Config) -> tuple[list[Weight], str]:
    """Return the model's weights, and the name of the class that built them. Raises CannotBuild.

    Only transformers' own classes are used. Code that comes with a model is never run.
    """
    if not config.model_types():
        raise CannotBuild("cannot build it without one")
    if not (find_spec("transformers") and find_spec("torch")):
        raise CannotBuild("is not installed (pip install 'l2sim[models]')")
    config.size("num_hidden_layers", 0, integer(0, MAX_LAYERS))  # Refuse too many before building any.
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            transformers = import_module("transformers")
            model = _model(transformers, config)
            account_for_weights(config, _words_in_source(model))
    except CannotBuild:
        raise
    except Exception as error:  # Each of transformers' hundreds of models fails in its own way.
        cause = str(error).strip().partition("\n")[0][:100]
        raise CannotBuild(f"could not build it ({type(error).__name__}: {cause})") from None
    finally:
        logging.disable(disabled_level)
    return list(_weights_of(model)), f"{type(model).__name__} of transformers {transformers.__version__}"


def _model(transformers: Any, config: Config) -> Any:
    """Build the language model, and give `config` the defaults that transformers took for it."""
    known = transformers.CONFIG_MAPPING
    keys = next((part for part in (config.whole, config.inner) if str(part.get("model_type")) in known), None)
    if keys is None:
        raise CannotBuild(f"{transformers.__version__} does not know it")
    if not config.get("vocab_size") and not config.inner:
        raise CannotBuild("cannot build it without a vocab_size")
    text_config = known[keys["model_type"]].from_dict(_safe(keys)).get_text_config()
    completed = Config(text_config.to_dict())
    needed = (*_NEEDED, "layer_types", *filter(_OF_MIXERS.match, completed.keys))
    config.defaults = {key: size for key in needed if (size := completed.get(key))}
    if completed.has("sliding_window") and not completed.has("layer_types"):
        config.defaults |= {"layer_types": ["sliding_attention"] * len(completed.layers)}
    generates = type(text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_encoder = type(text_config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if generates and not is_encoder else transformers.AutoModel
    with import_module("torch").device("meta"):
        return auto.from_config(text_config, trust_remote_code=False, attn_implementation="eager")


def _words_in_source(model: Any) -> set[str]:
    """Return the words in the code of the model and of its config.

    transformers accepts any key in silence, so a key that this code never names has played no part.
    """
    sources = (
        Path(inspect.getfile(type(part))).read_text(encoding="utf-8") for part in (model, model.config)
    )
    return set(re.findall(r"\w+", " ".join(sources).lower()))


def _safe(value: Any) -> Any:
    """Return a config's value without the unsafe keys, at any depth."""
    if isinstance(value, list):
        return list(map(_safe, value))
    if not isinstance(value, dict):
        return value
    if "__float__" in value:  # This is how transformers saves an infinity.
        return float(value["__float__"])
    return {key: _safe(item) for key, item in value.items() if not any(word in key for word in _UNSAFE_KEYS)}


def _weights_of(model: Any) -> Iterator[Weight]:
    """Yield the parameters of the language model that are weights of GEMMs."""
    nn = import_module("torch").nn
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Embedding | nn.Conv1d | nn.Conv2d) or NOT_LANGUAGE.search(path):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            sides = tuple(parameter.shape)
            is_matrix = len(sides) in (2, 3) and (isinstance(module, nn.Linear) or min(sides[-2:]) > 1)
            if is_matrix and all(sides) and not NO_WEIGHT.search(name) and "conv" not in name:
                is_transposed = type(module).__name__ == "Conv1D"  # GPT-2's linear layer is stored K x N.
                module_path = path if name == "weight" else f"{path}.{name}"
                yield Weight(module_path, sides[::-1] if is_transposed else sides)
