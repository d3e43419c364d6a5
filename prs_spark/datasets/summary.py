"""The base class of command results, and the formatting of their summaries as text and HTML."""

from collections.abc import Mapping
from html import escape
from typing import Any

_MAX_LIST_ITEMS = 30

# The printed labels of summary keys that are not standard terms. A nested key is listed as "parent.key", so
# that the name of a user's model, trait or column is never relabelled.
_LABELS_BY_KEY = {
    "against_panel": "LD reference check",
    "against_panel.ld_misfit": "LD mismatch",
    "chains_kept": "chains retained",
    "chosen": "selected hyperparameters",
    "chosen.net_share": "elastic net fraction",
    "chosen.share": "ensemble weight",
    "chosen.stack_share": "stacking fraction",
    "coverage.least": "minimum",
    "in_all": "total",
    "in_the_cohort": "variants matched in the cohort",
    "kept": "rows retained",
    "last_batch.lacking_variants": "missing variants",
    "least_shrinkage_factor": "minimum shrinkage factor",
    "least_variance_share": "minimum variance fraction",
    "left_out": "excluded",
    "refused_files": "rejected files",
    "shares": "variance fractions",
    "strongest": "strongest associations",
}


class CommandResult:
    """The result of a command: a `Dataset`, a `FileResult`, an `Evaluation` or a `PipelineResult`.

    Attributes:
        kind: The type of the result, such as "cohort" or "evaluation".
        label: Its name in messages.
        summary: What the command prints, as a dictionary. `summary_types.py` lists each command's keys.
    """

    kind: str
    label: str
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"<{self.kind} at {self.label}: {self.summary}>"

    def _repr_html_(self) -> str:
        """Render the summary and the tables' column names for a notebook."""
        title, *summary_lines = format_result(self).split("\n")
        table_rows = (
            f"<tr><th>.{name}</th><td style='text-align:left'>{', '.join(columns)}</td></tr>"
            for name, columns in self._get_table_columns().items()
        )
        body = escape("\n".join(summary_lines))
        return f"<b>{escape(title)}</b><pre>{body}</pre><table>{''.join(table_rows)}</table>"

    def _get_table_columns(self) -> dict[str, list[str]]:
        """Return the column names of each table that a notebook lists."""
        return {}


def _get_label(key: str, parent_key: str | None) -> str:
    """Return the printed label of a summary key. A nested key may be a user's name, and keeps underscores."""
    if parent_key is None:
        return _LABELS_BY_KEY.get(key, key.replace("_", " "))
    return _LABELS_BY_KEY.get(f"{parent_key}.{key}", key)


def _format_entry(key: str, value: Any, depth: int = 1, parent_key: str | None = None) -> list[str]:
    """Format a summary entry as lines indented to `depth`. A None or empty `value` has no lines."""
    if value is None or (isinstance(value, list | dict) and not value):
        return []
    indent = "  " * depth
    heading = f"{indent}{_get_label(key, parent_key)}:"
    if isinstance(value, dict):
        lines = [heading]
        for child_key, child_value in value.items():
            lines += _format_entry(child_key, child_value, depth + 1, key)
        return lines
    if isinstance(value, list):
        items = value[:_MAX_LIST_ITEMS]
        if len(value) > _MAX_LIST_ITEMS:
            items.append(f"and {len(value) - _MAX_LIST_ITEMS} more")
        return [heading, *(f"{indent}  - {_format_list_item(item)}" for item in items)]
    return [f"{heading} {_format_scalar(value)}"]


def _format_scalar(value: Any) -> str:
    """Format a boolean as yes or no, an integer with thousands separators, and a float to 4 digits."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if type(value) is int:
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else f"{value}"


def _format_list_item(item: Any) -> str:
    """Format a list item on one line, and a dictionary as comma-separated "key value" pairs."""
    return ", ".join(f"{key} {value}" for key, value in item.items()) if isinstance(item, dict) else str(item)


def format_summary_lines(summary: Mapping[str, Any]) -> list[str]:
    """Format a nested `summary` as indented "label: value" lines."""
    return [line for key, value in summary.items() for line in _format_entry(key, value)]


def format_result(result: CommandResult, extra_entries: Mapping[str, Any] | None = None) -> str:
    """Format `result` for the terminal: a title, any genome build, the summary, and then `extra_entries`."""
    build_entry = {"build": result.build or "not declared"} if hasattr(result, "build") else {}
    entries = {**build_entry, **result.summary, **(extra_entries or {})}
    return "\n".join([f"{result.kind}: {result.label}", *format_summary_lines(entries)])
