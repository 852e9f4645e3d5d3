"""Training: `run` sets a run up, `loop` drives it, and `step` takes one step."""
