"""A torch-free description of a model, and the two torch back ends, which are imported on demand."""

DEFAULT_MODEL = "quality"
