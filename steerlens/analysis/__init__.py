"""Where a direction fires, what writes and reads it, and what it does to the logits."""

from steerlens.analysis.attribution import WritersResult, writers
from steerlens.analysis.channels import ChannelsResult, rogue_channels
from steerlens.analysis.cosine_law import RetentionResult, retention
from steerlens.analysis.cosines import SimilarityResult, similarity
from steerlens.analysis.lens import LensResult, logit_lens
from steerlens.analysis.patching import ReadersResult, readers
from steerlens.analysis.projection import Projection, project
from steerlens.analysis.tracing import TraceResult, trace
