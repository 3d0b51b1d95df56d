"""Data: reading a user's as records, splitting it, and tokenizing it into a cache. And what a task is."""

from .source import Data

__all__ = ["Data"]
