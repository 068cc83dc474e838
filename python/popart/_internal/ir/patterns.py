"""The classes that choose graph rewrites."""

from popart import Patterns, PatternsLevel

__all__ = ["Patterns", "PatternsLevel"]
