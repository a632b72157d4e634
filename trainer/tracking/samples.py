"""Lays out the answer to a sample prompt as text, for the console and the dashboards.

A model may write anything, so each form keeps its reader from taking the answer for markup.
"""

import html
from collections.abc import Sequence

from .cells import printable
from .record import Record

_PROMPTS_ON_THE_CONSOLE = 5
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 60, 160


def console_lines(records: Sequence[Record]) -> list[str]:
    """Returns a line for each of the first prompts. Quotes show where a text begins and ends."""
    lines = [
        f"{printable(record['set'])}  {_quoted(record['prompt'], _PROMPT_CHARACTERS)} → "
        + _quoted(record["text"], _ANSWER_CHARACTERS)
        for record in records[:_PROMPTS_ON_THE_CONSOLE]
    ]
    if (more := len(records) - len(lines)) > 0:
        lines.append(f"and {more:,} more prompt{'s' * (more > 1)}")
    return lines


def as_plain_text(record: Record) -> str:
    text = "\n\n".join(f"{title}:\n{text}" for title, text in _parts(record).items())
    return text.encode(errors="replace").decode()


def as_html(record: Record) -> str:
    """Returns HTML that Markdown passes through unchanged."""
    return "\n\n".join(
        f"<h4>{title}</h4>\n\n<pre><code>{_escaped(text)}</code></pre>"
        for title, text in _parts(record).items()
    )


def _parts(record: Record) -> dict[str, str]:
    parts = {"Prompt": record["prompt"], f"Answer at step {record['step']:,}": record["text"]}
    if record.get("baseline_text") is not None:
        parts["The baseline's answer"] = record["baseline_text"]
    return parts


def _quoted(text: str, most: int) -> str:
    return f'"{printable(text[:most])}"' + "…" * (len(text) > most)


def _escaped(text: str) -> str:
    # Markdown expands tabs and empties blank lines, even inside <pre>.
    spaces = {ord(char): f"&#{ord(char)};" for char in "\t\n\r"}
    return html.escape(text).translate(spaces).encode(errors="replace").decode()
