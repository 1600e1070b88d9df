"""A calculator that a model's activations drive, with no parser between them."""

import lazy_loader

# Lazily, so that replaying a bundle imports no tokenizer.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
