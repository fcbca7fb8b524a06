"""Runs on disk: their conditions, manifests and folders, and what identifies a model."""
