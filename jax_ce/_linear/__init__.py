"""Backends that include the projection."""
