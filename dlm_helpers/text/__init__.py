"""The tokenizer, and reading corpora."""

from .corpus import stdlib_corpus
from .files import read_text
from .tokenizer import Tokenizer

__all__ = ["Tokenizer", "read_text", "stdlib_corpus"]
