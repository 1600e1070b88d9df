"""Subspaces, probes and similarity: tensors in, no model."""
