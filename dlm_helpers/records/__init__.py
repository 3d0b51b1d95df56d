"""A user's data on its way to training, in the order that it travels.

`source` names it, `folders` and `tables` read its rows, `columns` and `rows` make texts or pairs of them, `splits`
stores and divides those, and `cache` holds their tokens on disk.
"""

from .source import Data

__all__ = ["Data"]
