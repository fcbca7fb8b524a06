"""Safetensors: steerlens's own files, and the study's released layout that they extend."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from steerlens.errors import InputError
from steerlens.vectors.formats.contents import Contents

_STUDY_MODEL = "openai-gpt (GPT-1, 2018)"
_STUDY_METHOD = "mean difference, last token"
_STUDY_TENSOR = re.compile(r"layer_(0|[1-9]\d*)(_std)?|resid_norm_(0|[1-9]\d*)")


def write(file: Path, contents: Contents) -> None:
    """Write `layer_N` and `layer_N_std` tensors, with every other field in the metadata."""
    tensors = {
        f"layer_{fields['layer']}{suffix}": torch.tensor(data, dtype=torch.float32, device="cpu")
        for fields in contents.vectors
        for suffix, data in (("", fields["values"]), ("_std", fields["std"]))
        if data is not None
    }
    # Not save_file: it reports a full disk as a SafetensorError and ignores the umask.
    file.write_bytes(safetensors.torch.save(tensors, {"steerlens": contents.header()}))


def load(file: Path) -> Contents | dict[str, Tensor]:
    """Either layout's vectors, or else the tensors by name."""
    with safetensors.safe_open(file, framework="pt") as stored:
        metadata = stored.metadata() or {}
        names = stored.keys()
        tensors = {name: stored.get_tensor(name) for name in names}
    if "steerlens" not in metadata:
        if kinds := [key.split(".")[1] for key in metadata if key.startswith("steerlens.")]:
            raise InputError(f"It holds a saved {kinds[0]}. Open it with load_{kinds[0]}.")
        in_layout = all(map(_STUDY_TENSOR.fullmatch, tensors))
        return _read_study_layout(tensors, metadata) if in_layout else tensors
    contents = Contents.from_header(metadata["steerlens"])
    for fields in contents.vectors:
        fields["values"] = tensors.pop(f"layer_{fields['layer']}")
        fields["std"] = tensors.pop(f"layer_{fields['layer']}_std", None)
    if tensors:
        raise InputError(f"Its header does not list the tensor {min(tensors)!r}. Save it again.")
    return contents


def _read_study_layout(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Contents:
    layers = sorted({int(number) for name in tensors for number in re.findall(r"\d+", name)})
    labels: dict[str, Any] = {"model": metadata.get("model"), "method": metadata.get("method")}
    if labels["method"] == _STUDY_METHOD:
        labels |= {"method": "mean_diff", "read_at": "last token"}
    if is_gpt1 := labels["model"] == _STUDY_MODEL:
        labels |= {"model": "gpt1", "architecture": "openai-gpt", "concept": "sentiment"}
    norms = {name: t.item() for name, t in tensors.items() if name.startswith("resid_norm")}
    vectors = [
        {
            "values": tensors[f"layer_{layer}"],
            "layer": layer,
            "std": tensors.get(f"layer_{layer}_std"),
            "resid_norm": norms.get(f"resid_norm_{layer}"),
            **labels,
        }
        for layer in layers
    ]
    return Contents(vectors, 12 if is_gpt1 else None)
