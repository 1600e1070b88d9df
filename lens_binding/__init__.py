"""Lens Binding: fast, controlled interpretability studies for TransformerLens models.

The public names are listed in `__init__.pyi`. Each is imported at first use, so that listing
studies and opening a saved run do not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
