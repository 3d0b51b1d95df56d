"""Reading prompts and answers: regular expressions for the tasks' templates, and JSON that may be malformed."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any


def any_of(choices: Iterable[object]) -> str:
    """Return a regular expression that matches any one of `choices` literally."""
    return f"(?:{'|'.join(re.escape(str(choice)) for choice in choices)})"


def template_pattern(templates: Iterable[str], **fields: str) -> str:
    """Return a regular expression that matches any of these format strings, given a pattern for each {field}."""
    escaped = (re.escape(template).replace(r"\{", "{").replace(r"\}", "}") for template in templates)
    return f"(?:{'|'.join(escaped).format(**fields)})"


def parse_json(text: str, make_object: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    """Return the value of `text`, or None if it is not JSON. `make_object` gets each object's (key, value) pairs."""
    try:
        return json.loads(text, object_pairs_hook=make_object)
    except (ValueError, RecursionError):
        return None
