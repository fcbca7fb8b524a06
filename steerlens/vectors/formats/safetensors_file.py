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


def read(file: Path) -> Contents:
    """Read either layout."""
    with safetensors.safe_open(file, framework="pt") as stored:
        metadata = stored.metadata() or {}
        names = stored.keys()
        tensors = {name: stored.get_tensor(name) for name in names}
    if "steerlens" not in metadata:
        return _read_study_layout(tensors, metadata)
    contents = Contents.from_header(metadata["steerlens"])
    for fields in contents.vectors:
        fields["values"] = tensors.pop(f"layer_{fields['layer']}")
        fields["std"] = tensors.pop(f"layer_{fields['layer']}_std", None)
    if tensors:
        raise InputError(f"Its header does not list the tensor {min(tensors)!r}. Save it again.")
    return contents


def _read_study_layout(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Contents:
    matches = {name: _STUDY_TENSOR.fullmatch(name) for name in sorted(tensors)}
    if unknown := [name for name, match in matches.items() if not match]:
        raise InputError(
            f"It holds the tensor {unknown[0]!r}, and a vector file has only layer_N, layer_N_std "
            "and resid_norm_N. Load it with safetensors and call SteeringVector(values, layer)."
        )
    layers = sorted({int(match[1] or match[3]) for match in matches.values() if match})
    labels: dict[str, Any] = {"model": metadata.get("model"), "method": metadata.get("method")}
    if labels["method"] == _STUDY_METHOD:
        labels |= {"method": "mean_diff", "read_at": "last token"}
    if is_gpt1 := labels["model"] == _STUDY_MODEL:
        labels |= {"model": "gpt1", "architecture": "openai-gpt", "concept": "sentiment"}
    vectors = [
        {
            "values": tensors[f"layer_{layer}"],
            "layer": layer,
            "std": tensors.get(f"layer_{layer}_std"),
            "resid_norm": None
            if (norm := tensors.get(f"resid_norm_{layer}")) is None
            else norm.item(),
            **labels,
        }
        for layer in layers
    ]
    return Contents(vectors, 12 if is_gpt1 else None)
