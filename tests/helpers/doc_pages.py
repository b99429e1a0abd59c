"""The Markdown pages whose examples and links are tested."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOC_PAGES = [
    REPOSITORY_ROOT / "README.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
    *sorted(REPOSITORY_ROOT.glob("plugins/*/README.md")),
]


def format_page_id(page):
    return str(page.relative_to(REPOSITORY_ROOT))
