"""Writing updates as files that need no steerlens, and reading back what was written."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from steerlens.errors import FileError
from steerlens.fitting.exporting.updates import Update, altered
from steerlens.models import Adapter

_KEY = "base_model.model.{}.lora_{}.weight"


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, which takes the name only once it is complete."""
    try:
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise FileError(f"{folder} exists, and export replaces nothing. Give a new folder.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".export-", dir=folder.parent) as private:
            (scratch := Path(private) / "files").mkdir()
            yield scratch
            scratch.rename(folder)  # This fails if something has been put there meanwhile.
    except (OSError, SafetensorError) as error:
        raise FileError(f"Cannot write {folder} ({error}). Choose another folder.") from error


def write_lora(plain: Adapter, updates: list[Update], folder: Path) -> Adapter:
    """Return the model that the files give. All matrices get one rank, as vLLM expects."""
    rank, tensors = max(len(update.writers) for update in updates), {}
    for update in updates:
        zeros = (0, 0, 0, rank - len(update.writers))
        tensors[_KEY.format(update.name, "A")] = F.pad(update.readers, zeros).contiguous()
        tensors[_KEY.format(update.name, "B")] = F.pad(update.writers, zeros).T.contiguous()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": plain.inner.name_or_path or None,
        "revision": getattr(plain.inner.config, "_commit_hash", None),
        "target_modules": [update.name for update in updates],
        "fan_in_fan_out": isinstance(updates[0].matrix, Conv1D),
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, file := folder / "adapter_model.safetensors", {"format": "pt"})
    stored = load_file(file)
    for update in updates:
        a, b = (stored[_KEY.format(update.name, side)].to(update.readers.device) for side in "AB")
        update.readers, update.writers = a.clone(), b.T.clone()
    return altered(plain, updates)


def write_merged(plain: Adapter, updates: list[Update], folder: Path) -> Adapter:
    """Return the model that the files give, in which each sum is rounded to the model's dtype."""
    weights, devices = plain.inner.state_dict(), {}
    for update in updates:
        old, change = update.matrix.weight, update.writers.T @ update.readers
        new = old + (change.T if isinstance(update.matrix, Conv1D) else change)
        name = f"{update.name}.weight"
        weights[name], devices[name] = new.to("cpu", old.dtype), old.device
    plain.inner.save_pretrained(folder, state_dict=weights)
    plain.tokenizer.save_pretrained(folder)
    stored = type(plain.inner).from_pretrained(folder, dtype=plain.dtype).state_dict()
    return altered(plain, [], {name: stored[name].to(device) for name, device in devices.items()})
