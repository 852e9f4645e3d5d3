"""Pictures, text and prompt lists to vectors, fast."""
