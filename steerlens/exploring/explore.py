"""`explore`: from a user's arguments to the widget."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Unpack

from steerlens.data.chat import has_template
from steerlens.data.texts import is_templated
from steerlens.engine.sampling import Sampling, SamplingOptions
from steerlens.errors import InputError, SteerlensError, brief, check_choice, check_count
from steerlens.exploring.selection import Offered, Selection, as_literals, choices, own_strength
from steerlens.models import Model, adapt
from steerlens.vectors.checks import check_number

if TYPE_CHECKING:
    from steerlens.exploring.widget import Explorer

_OPENER, _QUESTION = "my cousin moved to the coast and", "How was your weekend?"


def explore(
    model: Model,
    vectors: Offered,
    prompt: str | None = None,
    *,
    strength: float | None = None,
    positions: Literal["all", "prompt", "response"] = "all",
    chat: bool | Mapping[str, Any] | None = None,
    seed: int = 0,
    **sampling: Unpack[SamplingOptions],
) -> Explorer:
    """Return a notebook widget that streams negative, unsteered and positive text side by side.

    Its `.intervention` is the current setting. The model runs as it stands, and is left so.

    Args:
        vectors: One vector, a `VectorSet`, an `Intervention`, or a dict of named ones.
        strength: By default, the steering's own, or 0.25 for a set with a vector for each block.
        chat: Whether the prompt goes into the chat template. By default it does, if the model
            has one. A dict has options for `chat_prompts`, such as `system`.
        sampling: As for `generate`.
    """
    if find_spec("ipywidgets") is None:
        raise SteerlensError(
            "explore needs ipywidgets. Run `pip install ipywidgets`, or install steerlens with "
            "its extra [explore], and then restart Jupyter."
        )
    from steerlens.exploring.widget import Explorer

    adapter, offered = adapt(model), choices(vectors)
    if prompt is not None and (not isinstance(prompt, str) or is_templated(prompt)):
        raise InputError(
            f"prompt must be one plain text, not {brief(prompt)}. explore applies the chat "
            'template itself, with any options in chat={"system": ...}.'
        )
    if not isinstance(chat, bool | Mapping | None):
        raise InputError(f"chat must be True, False or a dict of options, not {brief(chat)}.")
    name = next(iter(offered))
    strength = own_strength(offered[name]) or 0.25 if strength is None else strength
    if check_number("strength", strength) < 0:
        raise InputError("Both signs are shown, so give a positive strength.")
    check_choice("positions", positions, ("all", "prompt", "response"))
    Sampling.of(sampling)
    can_chat = has_template(adapter, {})
    is_chat = can_chat if chat is None else chat is not False
    first = Selection(
        offered=vectors,
        prompt=(_QUESTION if is_chat else _OPENER) if prompt is None else str(prompt),
        name=name,
        block=adapter.n_layers * 3 // 4,
        strength=float(strength),
        seed=check_count("seed", seed, 0),
        chat=is_chat,
        positions=positions,
        chat_options=as_literals(chat if isinstance(chat, Mapping) else {}),
        sampling=as_literals(sampling),
    )
    return Explorer(model, first, can_chat)
