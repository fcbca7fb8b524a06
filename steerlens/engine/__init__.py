"""The only code that runs a model. Tokens, edits and a read go into `run`."""

from steerlens.engine.activations import Activations, activations
from steerlens.engine.batch import Batch
from steerlens.engine.completions import Completion, check_reached, completions
from steerlens.engine.engine import in_order, run
from steerlens.engine.generation import generate, nll, stream
from steerlens.engine.likelihoods import Likelihood, likelihoods, mean_nll
from steerlens.engine.packed.choosing import EnginePath, engine_path
from steerlens.engine.requests import Read, Request, Tick, Workspace
from steerlens.engine.sampling import Sampling, noise_key
