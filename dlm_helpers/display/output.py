"""Tables and source listings that show in any notebook viewer, trusted or not."""

import html
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from IPython.display import HTML, Markdown

from ..measure.race import describe_row


def listing(*functions: Callable[..., Any]) -> Markdown:
    """Return the source code of functions or classes, as highlighted Markdown."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    fence = "`" * max(3, source.count("`") + 1 if "```" in source else 0)
    return Markdown(f"{fence}python\n{source}{fence}")


def html_row(tag: str, cells: list[Any]) -> str:
    """Return a row of escaped cells. Each $ gets its own element, or MathJax would typeset what two enclose."""
    escaped = (html.escape(str(cell)).replace("$", "<span>$</span>") for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in escaped) + "</tr>"


def table(rows: Mapping[str, Mapping[str, Any]]) -> HTML:
    """Return a table of rows by label, such as those of `speed_table` or your own. Cells are shown as text."""
    described = {label: describe_row(row, others=True) for label, row in rows.items()}
    columns = list(dict.fromkeys(column for row in described.values() for column in row))
    lines = [[label, *(row.get(column, "") for column in columns)] for label, row in described.items()]
    body = "".join(html_row("td", line) for line in lines)
    return HTML(f"<table><thead>{html_row('th', ['', *columns])}</thead><tbody>{body}</tbody></table>")
