"""Queries and classification."""
