"""A plan as one HTML page. Its scripts draw it from the JSON of `data.py`, and put users' text only into text nodes.

Each part of the page has a script, which builds it once and then shows whatever is selected. `main.js` has the list of
parts, and says what a choice in one of them selects in the others.
"""

from __future__ import annotations

import html
import json
from importlib.resources import files

from shardwright.report.page.data import Contents, encode

_SCRIPTS = (
    "dom.js",
    "summary.js",
    "timeline.js",
    "collectives.js",
    "tiles.js",
    "source.js",
    "memory.js",
    "fitting.js",
    "pipelines.js",
    "main.js",
)


def render(contents: Contents) -> str:
    template = _read_asset("page.html").replace("/*css*/", _read_asset("page.css"))
    template = template.replace("/*js*/", "\n".join(map(_read_asset, _SCRIPTS)))
    # With "<" escaped, no text of the user's can end the script element.
    return template.replace("/*data*/", json.dumps(encode(contents), separators=(",", ":")).replace("<", "\\u003c"))


def _read_asset(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")


def in_iframe(page: str) -> str:
    """For a notebook, which should share neither styles nor scripts with the page."""
    attributes = 'title="Shardwright plan" sandbox="allow-scripts" style="width:100%;height:760px;border:0"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'
