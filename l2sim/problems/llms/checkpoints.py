"""Gets a model's weights from the headers of its safetensors files, without reading any of their data."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from l2sim.base.files.documents import read_json
from l2sim.base.files.text import reading
from l2sim.base.settings.values import integer, several
from l2sim.problems.llms.config import Config
from l2sim.problems.llms.packing import Header, unknown_packing, unpacked
from l2sim.problems.llms.quantisation import Quantisation
from l2sim.problems.llms.tensors import EMBEDDING, LAYER, NO_WEIGHT, NOT_LANGUAGE, Weight

MAX_HEADER_BYTES = 100 * 2**20  # This is the limit of the format's own reader. It holds for the index too.
_LENGTH_BYTES = 8  # A file begins with the length of its header, which is JSON.
# This matches a name such as model-00001-of-00004.safetensors.
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)")
_SHAPE = several(integer(0, 2**48))
# This matches the name of a weight's tensor. Whichever group matches has the name of its module.
_WEIGHT = re.compile(r"(.+)[._](?:weight|weight_packed|qweight)|(.+_proj)(?:_blocks)?|(.+[._]fn)")
_PACKED_TYPES = ("I8", "U8", "I16", "I32", "U32")


class Incomplete(Exception):
    """Some of the checkpoint is missing, as it is before a download has ended."""


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def weights_in(
    folder: Path, config: Config, quantisation: Quantisation, notes: list[str]
) -> Iterator[Weight]:
    """Yield the weights of the language model's GEMMs, and add any doubts to `notes`.

    Raises Incomplete, before it yields anything, if files or layers are missing.
    """
    headers = {name: header for path in _shards(folder) for name, header in _headers_in(path).items()}
    language = [name for name in headers if not NOT_LANGUAGE.search(name)]
    _check_layers(language, config, notes)
    has_weight = {name.rpartition(".")[0] for name in language if _WEIGHT.fullmatch(name)}
    unknown: dict[str, None] = {}
    for name in language:
        header, match = headers[name], _WEIGHT.fullmatch(name)
        module = match[match.lastindex or 0] if match else name
        is_table = EMBEDDING.search(module) or header.dtype == "I64"
        is_filter = "conv" in name and len(header.shape) > 2
        if is_table or is_filter or NO_WEIGHT.search(name):
            continue
        is_matrix = len(header.shape) >= 2
        # A weight that is compressed to a vector, or packed under a strange name, must not be lost.
        is_flattened = match and not is_matrix
        is_misnamed = not match and is_matrix and name.rpartition(".")[0] not in has_weight
        if (is_flattened or is_misnamed) and header.dtype in _PACKED_TYPES and LAYER.search(name):
            raise unknown_packing(name, header)
        if is_matrix and match:
            yield unpacked(module, name, headers, quantisation)
        elif is_matrix:
            unknown[re.sub(r"\.\d+\.", ".*.", name)] = None
    if unknown:
        notes.append(
            "These tensors are left out, as they do not seem to be weights of GEMMs: "
            f"{', '.join(list(unknown)[:10])}."
        )


def _check_layers(names: Iterable[str], config: Config, notes: list[str]) -> None:
    """Compare the tensors' layers with the config's. Raises Incomplete if the first or last is absent."""
    layers = config.count("num_hidden_layers")
    held = {int(number[1]) for name in names if "mtp" not in name and (number := LAYER.search(name))}
    if not held or not layers:
        return
    count = sum(layer < layers for layer in held)
    if not {0, layers - 1} <= held:
        raise Incomplete(f"it holds {count} of the model's {layers} layers")
    if count < layers:  # A pruned model may have layers that do nothing.
        notes.append(f"The checkpoint has no tensors for {layers - count} of the model's {layers} layers.")
    if len(held) - count > max(1, config.count("num_nextn_predict_layers")):
        notes.append(f"The checkpoint holds {len(held)} layers, but only the config's {layers} are counted.")


def _shards(folder: Path) -> list[Path]:
    """Return the files of the model's weights. Raises Incomplete if any is missing."""
    paths = _expected_shards(folder)
    if missing := [path.name for path in paths if not path.is_file()]:
        raise Incomplete(f"it lacks {len(missing)} of its {len(paths)} files, such as {missing[0]}")
    if all(path.name.startswith("adapter") for path in paths):
        raise Incomplete("it has no weights of the model itself")
    return paths


def _expected_shards(folder: Path) -> list[Path]:
    """Return the files that an index names, or else those that the names of the files imply.

    Not every file counts, since the folder may also hold an adapter, or the same weights in another form.
    """
    if indexes := list(folder.glob("*.safetensors.index.json")):
        index = min(indexes, key=lambda path: not path.name.startswith("model"))
        listed = Config(read_json(index, MAX_HEADER_BYTES)).table("weight_map")
        return [folder / name for name in sorted(set(map(str, listed.values())))]
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not (shard := _SHARD.fullmatch(paths[0].name)):
        return paths
    start, digits, ending, count = shard.groups()
    first = min(1, int(digits))  # Some tools number the shards from 0.
    return [folder / f"{start}{number:0{len(digits)}}{ending}" for number in range(first, first + int(count))]


def _headers_in(path: Path) -> dict[str, Header]:
    with reading(path) as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        text = file.read(length) if length <= MAX_HEADER_BYTES else b""
    try:
        entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        return {
            name: Header(str(entry["dtype"]), _SHAPE.convert(entry["shape"]))
            for name, entry in entries.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Incomplete(
            f"{path.name} has no safetensors header, and may be only a Git LFS pointer"
        ) from None
