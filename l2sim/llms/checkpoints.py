"""The weights that a folder of safetensors files holds, from the headers alone."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from l2sim.errors import InputError
from l2sim.files.documents import read_json
from l2sim.files.text import reading
from l2sim.llms.config import Config
from l2sim.llms.tensors import EMBEDDING, NO_WEIGHT, NOT_LANGUAGE, Weight
from l2sim.settings.values import integer, several
from l2sim.workload.dtypes import MX_BLOCK

DESCRIPTION = "quant_model_description.json"  # ModelSlim's: the scheme of each tensor
MAX_HEADER_BYTES = 100 * 2**20  # as in the format's own reader; also for the index and the description
_LENGTH_BYTES = 8
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,5})\.safetensors)")
_SHAPE = several(integer(0, 2**48))
_FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_WEIGHT = re.compile(r"(.+)[._](?:weight|weight_packed|qweight)|(.+_proj)(?:_blocks)?|(.+[._]fn)")
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale", "_scales")
_MODELSLIM = {
    "W8A8_MXFP8": "MXFP8",
    "W8A8FP8": "FP8",
    "W4A4_MXFP": "MXFP4",
    "W4A8_MXFP": "MXFP4",
    "W4A16_MXFP": "MXFP4",
    **{name: name for name in ("W8A8", "W8A16", "W4A8", "W4A16", "W4A4")},
}


class Incomplete(Exception):
    """Some of the checkpoint is missing, as before its download has ended."""


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def has_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def weights_in(folder: Path, config: Config, notes: list[str]) -> Iterator[Weight]:
    """Those of the language model's GEMMs. Raises Incomplete before it gives any."""
    headers = {name: header for path in _shards(folder) for name, header in _headers_in(path).items()}
    described = read_json(folder / DESCRIPTION, MAX_HEADER_BYTES) if (folder / DESCRIPTION).exists() else {}
    unknown: dict[str, None] = {}
    for name, header in headers.items():
        match = _WEIGHT.fullmatch(name)
        module = match[match.lastindex or 0] if match else name
        is_table = EMBEDDING.search(module) or header.dtype == "I64"
        is_filter = "conv" in name and len(header.shape) > 2
        if (
            len(header.shape) < 2
            or is_table
            or NOT_LANGUAGE.search(name)
            or NO_WEIGHT.search(name)
            or is_filter
        ):
            continue
        if match:
            yield _unpacked(module, name, headers, config, described)
        else:
            unknown[re.sub(r"\.\d+\.", ".*.", name)] = None
    if unknown:
        notes.append(
            f"These tensors are not taken for the weights of GEMMs: {', '.join(list(unknown)[:10])}."
        )


def _shards(folder: Path) -> list[Path]:
    """An index names them. Beside them there may be an adapter, or the same weights in another form."""
    for index in sorted(folder.glob("*.safetensors.index.json"), key=lambda path: path.name[:5] != "model"):
        listed = Config(read_json(index, MAX_HEADER_BYTES)).table("weight_map")
        paths = [folder / name for name in sorted(set(map(str, listed.values())))]
        break
    else:
        paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
        if shard := _SHARD.fullmatch(paths[0].name):
            numbers = range(min(1, int(shard[2])), int(shard[4]) + min(1, int(shard[2])))
            paths = [folder / f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in numbers]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise Incomplete(f"it lacks {len(missing)} of its {len(paths)} files, such as {missing[0]}")
    if all(path.name.startswith("adapter") for path in paths):
        raise Incomplete("it has no weights of the model itself")
    return paths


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


def _unpacked(
    module: str, name: str, headers: Mapping[str, Header], config: Config, described: Mapping[str, Any]
) -> Weight:
    """Quantised weights are stored several to an element, and each tool packs them its own way."""
    dtype, shape = headers[name]
    if name.endswith("_blocks"):  # gpt-oss: K is in blocks, along two axes
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if not 2 <= len(shape) <= 3 or not all(shape):
        raise InputError(f"{name} has the shape {list(shape)}, which is no matrix or stack of them")
    *stack, n, k = shape
    scale = next((headers[module + end] for end in _SCALES if module + end in headers), None)
    blocks = scale.shape[-1] if scale and scale.shape and scale.dtype in ("U8", "F8_E8M0", "F8_E4M3") else 0
    said = next(
        (ours for theirs, ours in _MODELSLIM.items() if str(described.get(name)).startswith(theirs)), None
    )
    if dtype in _FLOATS:
        stored = _FLOATS[dtype]
    elif dtype.startswith("F8"):
        stored = "MXFP8" if blocks * MX_BLOCK == k else "FP8"
    elif dtype == "F4":
        stored = "MXFP4"
    elif dtype in ("U8", "I8") and (
        said == "MXFP4" or (blocks and 2 * k // blocks in (MX_BLOCK, MX_BLOCK // 2))
    ):
        stored, k = "MXFP4", 2 * k
    elif dtype == "I8":
        stored = said or ("W8A8" if _quantises_activations(config) else "W8A16")
        if stored == "W4A8" and described.get("version") == "1.0.0":
            n *= 2
    elif dtype == "I32" and (bits := _weight_bits(config, said)) in (4, 8):
        stored, packed = said or f"W{bits}A16", 32 // bits
        if name.endswith("qweight"):  # K x N; GPTQ packs K, and AWQ packs N
            is_awq = "awq" in str(config.table("quantization_config").get("quant_method")).lower()
            n, k = (k * packed, n) if is_awq else (k, n * packed)
        else:
            k *= packed
    else:
        raise InputError(
            f"{name} is stored as {dtype}, in a way that l2sim does not know; "
            "give the config.json, and --quantisation"
        )
    return Weight(module, (*stack, n, k), stored)


def _scheme_groups(config: Config) -> list[Config]:
    """compressed-tensors describes the weights and activations of each group of modules."""
    groups = Config(Config(config.table("quantization_config")).table("config_groups"))
    return [Config(groups.table(name)) for name in groups.keys]


def _quantises_activations(config: Config) -> bool:
    return all(group.get("input_activations") for group in _scheme_groups(config))


def _weight_bits(config: Config, said: str | None) -> int:
    """0 unless the config gives one width for all."""
    if said:
        return 4 if said.startswith("W4") else 8
    widths = {Config(group.table("weights")).count("num_bits") for group in _scheme_groups(config)}
    return widths.pop() if len(widths) == 1 else Config(config.table("quantization_config")).count("bits")
