"""Converts a user's arguments to `ValidatedArguments`, or raises an error that names the fix.

Values are checked here when they are concrete. `_weighting` turns the same errors into NaN when
they are traced.
"""
