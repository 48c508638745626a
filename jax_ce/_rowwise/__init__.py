"""Backends on given logits."""
