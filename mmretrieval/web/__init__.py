"""The page and the HTTP API."""

DEFAULT_PORT = 7860
