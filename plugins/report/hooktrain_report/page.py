"""Renders the report as a self-contained HTML page."""

import base64
import json
from collections.abc import Mapping
from datetime import timedelta

import jinja2
import yaml

from core import Run, figure
from hooktrain_report.per_class import EvaluationArrays, build_class_tables


def render_page(run: Run, curves_png: bytes | None, arrays_by_split: Mapping[str, EvaluationArrays]) -> str:
    """Render the report.

    Args:
        run: The run to describe.
        curves_png: The plot to embed, or None to omit that section.
        arrays_by_split: The non-scalar results of each final evaluation.

    Returns:
        The HTML document.
    """
    summary = run.summary()
    metrics_by_split: dict[str, dict[str, float]] = {}
    for key, value in summary["metrics"].items():
        split, _, name = key.partition("/")
        if split != "train":  # training metrics describe the last step, and all others the best step
            metrics_by_split.setdefault(split, {})[name] = value
    metric_names = dict.fromkeys(name for metrics in metrics_by_split.values() for name in metrics if "/" not in name)
    class_tables = [
        table
        for split, metrics in metrics_by_split.items()
        for table in build_class_tables(split, metrics, arrays_by_split.get(split, {}))
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hooktrain_report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_metric": figure,
        "format_count": _format_count,
        "format_duration": _format_duration,
        "format_yaml": _format_yaml,
    }
    return environment.get_template("page.html").render(
        run=run,
        run_name=run.dir.resolve().name,
        summary=summary,
        curves_base64=curves_png and base64.b64encode(curves_png).decode(),
        metrics_by_split=metrics_by_split,
        metric_names=list(metric_names),
        class_tables=class_tables,
    )


def _format_count(count: float) -> str:
    """Format with decimals only if needed: weighted example counts can be fractional."""
    return f"{count:,.2f}".removesuffix(".00")


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _format_yaml(value: object) -> str:
    """Convert through JSON, because a config passed from Python can contain arbitrary objects."""
    return yaml.safe_dump(json.loads(json.dumps(value, default=str)), sort_keys=False, allow_unicode=True)
