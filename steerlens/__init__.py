"""Extract, shrink, apply and measure steering vectors on TransformerLens models.

Names are imported on first use, so that `steerlens --help` need not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
