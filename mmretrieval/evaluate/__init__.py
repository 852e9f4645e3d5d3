"""Metrics as pure functions, and the tasks that use them."""
