"""Loading and running models, whether they are HookedTransformers or TransformerBridges."""

from steerlens.models.adapter import Adapter, Model
from steerlens.models.first_use import Abilities, abilities, adapt, check_place, has_place
from steerlens.models.loading import load_model
