"""The public functions and classes, one per file."""
