"""Tables and source listings that show in any notebook viewer, trusted or not."""

import html
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from IPython.display import HTML, Markdown

from ..measure.race import describe_row


def listing(*functions: Callable[..., Any]) -> Markdown:
    """The real source of functions or classes, highlighted."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    fence = "`" * max(3, source.count("`") + 1 if "```" in source else 0)
    return Markdown(f"{fence}python\n{source}{fence}")


def table(rows: Mapping[str, Mapping[str, Any]]) -> HTML:
    """Rows by label: those of `speed_table` and `sample_quality`, or any cells of your own. Cells are shown as text."""
    described = {label: describe_row(row, others=True) for label, row in rows.items()}
    columns = list(dict.fromkeys(column for row in described.values() for column in row))

    def cells(tag: str, texts: list[Any]) -> str:
        # MathJax would typeset text between two dollar signs, unless they are in separate elements.
        escaped = (html.escape(str(text)).replace("$", "<span>$</span>") for text in texts)
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in escaped) + "</tr>"

    body = "".join(
        cells("td", [label, *(row.get(column, "") for column in columns)]) for label, row in described.items()
    )
    return HTML(f"<table><thead>{cells('th', ['', *columns])}</thead><tbody>{body}</tbody></table>")
