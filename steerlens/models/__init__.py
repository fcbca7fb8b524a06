"""Loading models, and the one place that knows a HookedTransformer from a TransformerBridge."""

from steerlens.models.adapter import Adapter, Model
from steerlens.models.loading import load_model
from steerlens.models.soundness import Abilities, abilities, adapt

__all__ = ["Abilities", "Adapter", "Model", "abilities", "adapt", "load_model"]
