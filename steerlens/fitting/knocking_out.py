"""`knock_out`: silence heads and MLPs, or hold them at their mean."""

from collections.abc import Iterable

from steerlens.data.texts import as_list
from steerlens.engine.activations import Texts, listed_texts
from steerlens.engine.levels import ready
from steerlens.errors import InputError, check_count
from steerlens.models import Model, adapt
from steerlens.sites import Component
from steerlens.steering import Intervention, Positions
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Reference
from steerlens.steering.operations import KnockOut


def knock_out(
    model: Model,
    parts: str | Iterable[str],
    texts: Texts | None = None,
    *,
    positions: Positions | None = None,
) -> Intervention:
    """Return an intervention that sets these parts to zero, or to their mean on `texts`.

    Its random control is as many other parts of the same kinds.

    Args:
        parts: Names such as "head 9.6", "attention 9" or "mlp 10", which are the index of the
            tables of `writers` and `readers`.
        positions: As in `Intervention`. By default, every token but the massive ones.
    """
    adapter = adapt(model)
    names = [parts] if isinstance(parts, str) else as_list(parts, "The parts")
    if not names:
        raise InputError("There are no parts to knock out. Give a name such as 'head 9.6'.")
    reference = None if texts is None else Reference(tuple(listed_texts(adapter, texts)))
    edits = []
    for part in dict.fromkeys(map(Component.named, names)):
        check_count(f"In {part}, the head", part.head or 0, 0, adapter.n_heads - 1)
        operation = KnockOut(str(part), adapter.n_heads, reference=reference)
        edits.append(Edit.of(operation, (part.place.layer,), (part.place.site,), positions))
    return ready(adapter, Intervention.of(edits))
