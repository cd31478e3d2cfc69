"""Launches for the extra ops."""
