"""Searches for the best schedule."""
