"""The iterator that `Model.stream` returns."""

from collections.abc import Callable, Generator, Iterator

from ..decoding.record import Row
from .generation import Detokenizer, Generation


class Stream(Iterator[str]):
    """Yields a string for each pass: the whole text so far, or with `append` only the final text that is new."""

    def __init__(
        self,
        passes: Generator[None, None, None],
        row: Row,
        detokenizer: Detokenizer,
        finish: Callable[[], Generation],
        append: bool,
    ) -> None:
        self._passes = passes
        self._row = row
        self._detokenizer = detokenizer
        self._finish = finish
        self._append = append
        self._given = 0  # how many characters have been yielded, with `append`
        self._generation: Generation | None = None
        self.progress = 0.0  # the revealed share of the budget, which never falls and is 1 at the end

    def __next__(self) -> str:
        next(self._passes)
        row = self._row
        pending = row.drafts[-1].pending
        revealed = len(row.tokens) + len(pending) - pending.count(self._detokenizer.tokenizer.mask_id)
        self.progress = max(self.progress, revealed / (row.budget + 1))
        if row.finish_reason:
            self.progress = 1.0
            self.close()
            self._generation = self._finish()
        if not self._append:
            frame = self._detokenizer.frame(row)
            return frame.settled + frame.draft
        new = self._detokenizer.final_text(row)[self._given :]
        self._given += len(new)
        return new

    @property
    def generation(self) -> Generation:
        """Return the finished answer, as `generate` would."""
        if self._generation is None:
            raise ValueError("the stream has not reached its end, so it has no generation")
        return self._generation

    def close(self) -> None:
        """Stop decoding, and release the KV cache. The model's prefix cache may keep what was read."""
        self._passes.close()
