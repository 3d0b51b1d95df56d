"""Text as a model meets it: files, tokenizers, chat messages, and the regexes, schemas and tools that bind it."""

from .corpus import stdlib_corpus
from .files import read_text
from .tokenizer import Tokenizer

__all__ = ["Tokenizer", "read_text", "stdlib_corpus"]
