"""Low-rank updates to the matrices through which a block writes, and the files that hold them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from steerlens.errors import FileError, ModelError
from steerlens.models import Adapter, adapt
from steerlens.models.copies import Copy
from steerlens.models.first_use import same_logits, trial_log_probs
from steerlens.models.loading import loader_of
from steerlens.sites import Place

_KEY = "base_model.model.{}.lora_{}.weight"


@dataclass(eq=False)
class Update:
    """x · readersᵀ · writers, which is added to what a matrix gives. Copies of a model share it."""

    name: str
    layer: int
    in_attention: bool
    matrix: Any
    readers: Float[Tensor, "rank d_in"]
    writers: Float[Tensor, "rank d_model"]
    inputs: list[Float[Tensor, "token d_in"]] | None = None
    """While this is a list, it gets every x."""


class _Updated(nn.Module):
    def __init__(self, base_layer: nn.Module, update: Update) -> None:
        super().__init__()
        self.base_layer, self.update = base_layer, update

    def forward(self, x: Float[Tensor, "*token d_in"]) -> Float[Tensor, "*token d_model"]:
        update, usual = self.update, self.base_layer(x)
        if update.inputs is not None:
            update.inputs.append(x.flatten(0, -2))
        return usual + (x.float() @ update.readers.T @ update.writers).to(usual.dtype)


def as_shipped(adapter: Adapter) -> Adapter:
    """The plain transformers model that another program would load, around the same weights."""
    if departure := adapter.departure():
        raise ModelError(f"No checkpoint is this model, because {departure}. Load it anew.")
    if any(hasattr(module, "base_layer") for module in adapter.modules):
        raise ModelError(
            "This model has an adapter already. Call its merge_and_unload(), and export that "
            "with merge=True."
        )
    if adapter.inner is None:
        return _from_checkpoint(adapter)
    rejoined = {name: w for name, w in adapter.weights().items() if type(w) is Tensor}
    model = Copy(adapter.inner, frozen=True).root
    model.load_state_dict(rejoined, strict=False, assign=True)
    head = model.get_output_embeddings()
    if getattr(head, "bias", None) is not None and not head.bias.any():
        head.bias = None  # TransformerLens 3 put it there.
    # A bridge's tokenizer adds a BOS, which the checkpoint's own may not.
    model.tokenizer = (adapt(model) if adapt(model).has_tokenizer else adapter).tokenizer
    return adapt(model)


def _from_checkpoint(adapter: Adapter) -> Adapter:
    """GPT-1 has no transformers model inside it."""
    loader: Any = loader_of(adapter.model)
    if loader is not None:
        options = {name: loader.keywords[name] for name in ("revision", "dtype")}
        model = AutoModelForCausalLM.from_pretrained(loader.args[0], **options).to(adapter.device)
        model.tokenizer = adapter.tokenizer
        both = [
            torch.tensor(trial_log_probs(each, 16)[0], device="cpu")
            for each in (adapter, adapt(model))
        ]
        if same_logits(both[0], both[1], exact=not adapter.rounds):
            return adapt(model)
    raise ModelError(
        "export writes weights for transformers, and this model is not one of its checkpoints. "
        "Give a transformers model, or what steerlens.load_model returns, unedited."
    )


def blank_updates(plain: Any, layer: int) -> list[Update]:
    """For attention's last matrix and the MLP's, which experts lack."""
    heads: Any = getattr(plain.layout.socket(Place(layer, "z")), "module", None)
    others = [part for part in plain.blocks[layer].children() if heads not in part.modules()]
    inside = [module for part in others for module in (part, *part.children())]
    last = [module for module in inside if _widths(module)[1] == plain.d_model][-1:]
    updates = []
    for matrix in [heads] * (_widths(heads)[1] == plain.d_model) + last:
        a, b = (matrix.weight.new_zeros(0, n, dtype=torch.float32) for n in _widths(matrix))
        updates.append(Update(plain.modules[matrix], layer, matrix is heads, matrix, a, b))
    if not updates:
        raise ModelError(
            f"Block {layer} of this model writes through no matrix that a LoRA could change. "
            "Steer another block, or use steerlens.attach."
        )
    return updates


def altered(plain: Adapter, updates: list[Update], weights: Mapping[str, Tensor] = {}) -> Adapter:
    """A copy that follows these updates as they change, and has these weights for its own."""
    model = plain.plain_copy(frozen=True).root
    model.load_state_dict(weights, strict=False, assign=True)
    for update in updates:
        model.set_submodule(update.name, _Updated(model.get_submodule(update.name), update).eval())
    return adapt(model)


def _widths(module: Any) -> tuple[int, int]:
    """Of a matrix's input and output. Zeros, for any other module."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else (0, 0)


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
