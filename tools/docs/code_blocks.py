"""Read the fenced code blocks of the manual."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGE_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class CodeBlock(NamedTuple):
    info: str  # What follows the opening fence, such as `sh` or `html file=index.html`.
    text: str


def read_code_blocks(page: Path) -> list[CodeBlock]:
    fenced = re.findall(r"^```([^\n]*)\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)
    return [CodeBlock(info.strip(), text) for info, text in fenced]
