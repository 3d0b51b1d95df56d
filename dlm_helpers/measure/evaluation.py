"""The test cases of a comparison, and how answers to them are scored."""

import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..decoding.base import Settings
from ..decoding.ngrams import NgramTable, count_ngrams
from ..model.generation import Generation
from ..model.model import Model
from ..records.rows import Pair, cell_text
from ..records.source import as_data
from ..records.splits import FEWEST_PAIRS, SplitData, read_as_trained, report_left_out, task_data
from ..tasks.base import SPLITS, Task
from ..tasks.scoring import Case, Check, CheckFailed, Score, exact_match, score_of
from ..training.sources import cached_data
from .held_out import NEW_TOKENS, HeldOut, held_out_bits, pair_row, text_rows
from .intervals import Interval, mean_interval, wilson_interval
from .quality import is_right
from .race import ROUNDS


def chrf_of(case: Case, answer: str) -> float:
    """Return the F-score of character n-grams (Popović, 2015), from 0 to 100, with sacreBLEU's defaults.

    A report shows the mean over answers, which is not the corpus score that papers quote.
    """
    from sacrebleu import sentence_chrf

    return float(sentence_chrf(answer, case.references).score)


def intervals_of(scores: Sequence[Score], overlaps: Sequence[float]) -> dict[str, Interval]:
    """Return the `accuracy` of booleans or the mean `score` of numbers, and the mean chrF, with intervals."""
    if all(isinstance(score, bool) for score in scores):
        found = {"accuracy": wilson_interval(int(sum(scores)), len(scores))}
    else:
        found = {"score": mean_interval(scores)}
    mean, low, high = mean_interval(overlaps)
    return found | {"chrf": (mean, max(low, 0.0), min(high, 100.0))}


def last_request(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def lenient_scores(check: Check, cases: Sequence[Case], answers: Sequence[str]) -> dict[str, float]:
    """Return the mean score and chrF. A checker may fail on an answer, as a JSON parser would, which counts as zero."""

    def lenient(case: Case, answer: str) -> Score:
        try:
            return score_of(check, case, answer)
        except CheckFailed:
            return 0.0

    return {
        "score": statistics.fmean(map(lenient, cases, answers)),
        "chrf": statistics.fmean(map(chrf_of, cases, answers)),
    }


def trivial_scores(
    check: Check, cases: Sequence[Case], commonest: str, best: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Score three baselines that need no understanding of a prompt. `best` are the best decoder's answers."""
    answers = {
        "the commonest answer": [commonest for _ in cases],
        "a copy of the prompt": [last_request(case.prompt) for case in cases],
        "its answer to another prompt": [*best[1:], best[0]],
    }
    return {name: lenient_scores(check, cases, texts) for name, texts in answers.items()}


SCORED_PAIRS = 200
MOST_TUNING_PROMPTS = 20


def checker_of(chosen: Task, count: int) -> Check:
    examples = {
        cell_text(example.prompt): example
        for split in SPLITS[1:]
        for example in (chosen.every_example(split) if chosen.finite else chosen.examples(count, split))
    }
    return lambda prompt, expected, answer: is_right(chosen, examples[prompt], answer)


def returns_nothing(check: Check, case: Case) -> bool:
    try:
        return check(case.prompt, case.references[0], case.references[0]) is None
    except Exception:  # it is the user's code, and scoring will say what it raised
        return False


class Evaluation:
    """Holds the test prompts that fit the models, their references, and validation prompts to tune on."""

    def __init__(self, models: list[Model], data: Any, check: Check | None, count: int, seed: int) -> None:
        """Sample `count` cases. The first of the `models` is the one to judge."""
        self.models = models
        self.task = data if isinstance(data, Task) else None
        self.options: Settings = {"unfamiliar": "warn"}  # of `generate`
        if self.task:
            drawn = max(2 * count, 4 * FEWEST_PAIRS)  # some may repeat a prompt
            self.divided = SplitData(task_data(self.task, drawn), models[0].recipe.held_out)
            self.options = {"temperature": self.task.temperature}
            check = check or checker_of(self.task, drawn)
        else:
            self.divided = read_as_trained(as_data(data), models[0].recipe.held_out, models[0].training.get("data", {}))
        self.name = f"the {self.task.name} task" if self.task else self.divided.data.name
        self.test_name = ", ".join(self.divided.data._file_names.get("test", ())) or f"the test split of {self.name}"
        if check and not self.divided.pairs:
            raise ValueError(f"check judges answers, but {self.name} is plain text")
        self.check = check or exact_match

        self.held_out = HeldOut.of(self.divided, seed, count, self.trained_keys())
        self.pairs = list(filter(self.fits, self.held_out.pairs))
        dropped = {"sampled test pairs longer than the context": len(self.held_out.pairs) - len(self.pairs)}
        dropped["test cases that a model was trained on"] = self.held_out.trained_on
        report_left_out(self.name, dropped)
        self.left_out = dict(self.divided.left_out + Counter(dropped))
        self.cases = self.cases_in(self.held_out, count)
        if len(self.cases) < ROUNDS:
            raise ValueError(
                f"the test split gives {len(self.cases)} prompts that fit, and a race needs {ROUNDS}; "
                "use more data, or give a whole test file as dlm.Data(training_data, test=...)"
            )
        if check and all(returns_nothing(check, case) for case in self.cases):
            raise ValueError("check gives None even for the expected answers; it must return a bool or a number")
        assert self.held_out.validation
        self.tuning = self.cases_in(self.held_out.validation, min(MOST_TUNING_PROMPTS, 1 + len(self.cases) // 5))
        if not self.divided.pairs:
            budget = min(NEW_TOKENS, models[0].runner.context // 2)
            self.options = {"temperature": 0.7, "max_new_tokens": budget, "chat": False}

    def trained_keys(self) -> set[int]:
        """Return the `prompt_key` of all that the models, or runs before them, may have been trained on.

        A run records its own. Without that record, a prompt that the training data repeats is safe only if the model's
        one run had these very splits, and so left it out.
        """
        keys = {key for model in self.models for key in model._parts.prompts.tolist()}
        safe = (
            self.was_training_data(each) and not each.training.get("earlier_positions")
            for each in self.models
            if each.training
        )
        return keys if self.task or all(safe) else keys | self.divided.leaked

    def ngrams(self, model: Model) -> NgramTable:
        """Return a model's n-gram table. A model that was shared without one gets it from the training split."""
        if (
            model.traits.ngrams
            or not model.training
            or self.task
            or (model.recipe.pretrained and not self.divided.pairs)
        ):
            return model.traits.ngrams
        data = cached_data(model.recipe, model.tokenizer, self.divided, self.name, show_progress=False)
        return count_ngrams(data.sample_output())

    def fits(self, pair: Pair) -> bool:
        return all(sum(map(len, pair_row(model, pair))) <= model.runner.context for model in self.models)

    def cases_in(self, sample: HeldOut, count: int) -> list[Case]:
        if not self.divided.pairs:
            return [Case(prompt, []) for prompt in sample.text_prompts(self.models[0], count)]
        return [Case(pair.prompt, self.references(pair)) for pair in islice(filter(self.fits, sample.pairs), count)]

    def references(self, pair: Pair) -> list[str]:
        """Return every right answer to a pair's prompt, with a tool call as the model's template writes it."""
        if pair.with_calls:
            tokenizer = self.models[0].tokenizer
            return [tokenizer.decode(tokenizer.encode_answer(pair.messages))]
        return self.held_out.references[pair.turns]

    @property
    def judges_overlap(self) -> bool:
        """Return whether chrF counts in the verdict. It does not under a checker, or if the answers are labels."""
        return self.check is exact_match and not self.held_out.answers_are_labels

    def tuning_quality(self, outputs: list[Generation]) -> float:
        answers = [out.text for out in outputs]
        score = statistics.fmean(map(partial(score_of, self.check), self.tuning, answers))
        return score + statistics.fmean(map(chrf_of, self.tuning, answers)) / 100 if self.judges_overlap else score

    def was_training_data(self, model: Model) -> bool:
        if self.task:
            return model.recipe.task == self.task.name
        return bool(model.training.get("data", {}).get("sha256") == self.divided.sha256)

    def bits_per_byte(self, model: Model, as_diffusion: bool) -> Interval:
        """Score the test split. A published model is slow, so it scores only the raced answers, with one draw."""
        published = bool(model.recipe.pretrained)
        pairs = self.pairs[: min(len(self.cases), SCORED_PAIRS) if published else SCORED_PAIRS]
        rows = [pair_row(model, pair) for pair in pairs] or text_rows(model, self.held_out.texts)
        return held_out_bits(model, rows, as_diffusion, draws=1 if published else 4)
