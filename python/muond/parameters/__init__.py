"""The one description of a model."""
