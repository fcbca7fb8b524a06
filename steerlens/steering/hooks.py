"""An `Intervention` as TransformerLens hook functions."""

from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from steerlens.errors import InputError, ModelError
from steerlens.fitting.probing import Probe
from steerlens.models import Adapter
from steerlens.models.adapter import Resid, own_pass, tapped
from steerlens.models.user_hooks import muted
from steerlens.sites import Place
from steerlens.steering.edit import Edit
from steerlens.steering.intervention import Intervention
from steerlens.steering.positions import check_reach, is_steered
from steerlens.steering.tracking import Prompts, locate


class SteeringHook:
    """Applies one edit at one place. `attachment` is what put it on the model, if anything."""

    def __init__(self, edit: Edit, place: Place, adapter: Adapter | None, attachment: Any) -> None:
        self.edit, self.place, self.attachment = edit, place, attachment
        self.mend: object = None
        self._adapter = adapter if edit.positions != "all" or edit.when else None
        if adapter is None and (edit.positions != "all" or edit.when or place.layer < 0):
            raise InputError(
                "A hook alone sees neither the model's depth nor its padding and cache. "
                "Pass model=model to use a negative layer, positions or when."
            )

    def __call__(self, resid: Resid, hook: HookPoint) -> Resid:
        if self.attachment and own_pass.get():
            return resid
        if resid.shape[-1] != self.edit.vector.d_model:
            raise ModelError(
                f"This vector has width {self.edit.vector.d_model}, but {hook.name} has "
                f"{resid.shape[-1]}. Extract a vector from this model."
            )
        return tapped(self.place, self._steer, resid)

    def _steer(self, resid: Resid) -> Resid:
        edited = self.edit.apply(resid.flatten(0, -2)).view_as(resid)
        if self._adapter is None:
            return edited
        return torch.where(
            self._gate(self._adapter, resid).to(resid.device)[..., None], edited, resid
        )

    def _gate(self, adapter: Adapter, resid: Resid) -> Bool[Tensor, "batch pos"]:
        prompts, mask = locate(adapter.model, self, self.place, resid)
        lengths, width = prompts.lengths.to(mask.device), resid.shape[1]
        if prompts.alone:
            check_reach(self.edit.positions, int(lengths.min()), int(lengths.min()))
        position = (mask.cumsum(-1) - 1)[:, -width:]
        gate = is_steered(self.edit.positions, position, lengths) & mask[:, -width:].bool()
        if (probe := self.edit.when) is None:
            return gate
        if probe not in prompts.verdicts:
            prompts.verdicts[probe] = _verdicts(adapter, probe, prompts)
        return gate & prompts.verdicts[probe].to(gate.device)[:, None]


def hooks_for(
    intervention: Intervention, adapter: Adapter | None, attachment: Any = None
) -> list[SteeringHook]:
    """In the order in which they must run."""
    edits = intervention.edits
    return [SteeringHook(e, place, adapter, attachment) for e in edits for place in e.places]


def _verdicts(adapter: Adapter, probe: Probe, prompts: Prompts) -> Bool[Tensor, " batch"]:
    """Run the prompts once more, unsteered and unseen by the hooks of the pass that is waiting."""
    if prompts.tokens is None or prompts.tokens.shape != prompts.mask.shape:
        raise ModelError("when= needs the whole prompt's tokens. Start from text or token ids.")
    rows = zip(prompts.tokens.cpu(), prompts.mask.cpu().bool(), strict=True)
    with muted(adapter):
        return torch.tensor(
            probe.accepts(adapter, [tuple(ids[real].tolist()) for ids, real in rows])
        )
