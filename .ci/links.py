"""Fail if a page of the built site links to a file or an anchor of the site that does not exist."""

import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors, self.links = {""}, list[str]()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors.update(value for name, value in attrs if name == "id" and value)
        self.links += [value for name, value in attrs if name in ("href", "src") and value]


site = Path(sys.argv[1]).resolve()
pages = {path: Page(path) for path in site.rglob("*.html")}
broken = [] if pages else [f"{site} has no pages"]
for path, page in pages.items():
    for link in filter(lambda link: not link.scheme, map(urlsplit, page.links)):
        target = (path.parent / unquote(link.path)).resolve() if link.path else path
        if not target.exists() or (target in pages and unquote(link.fragment) not in pages[target].anchors):
            broken.append(f"{path.name}: {link.geturl()}")
sys.exit("\n".join(broken) or None)
