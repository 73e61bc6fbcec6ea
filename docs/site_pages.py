"""A hook for MkDocs. It makes a page of each file outside docs/ that the manual links to, starting from the README.

So the same links work in the repository and on the site, and one that leads nowhere fails the build.
"""

import logging
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
README = ROOT / "README.md"
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [README, *DOCS.glob("*.md")]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text, targets = _with_site_links(path)
        if (original := files.get_file_from_path(_address(path))) is not None:
            files.remove(original)
        is_manual = path.suffix == ".md" and path.parent in (ROOT, DOCS)
        if not is_manual:
            text = "---\nsearch: {exclude: true}\n---\n" + text
        inclusion = InclusionLevel.INCLUDED if is_manual else InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _address(path), content=text, inclusion=inclusion))
        waiting += [target for target in targets - seen if not target.is_relative_to(DOCS)]
        seen |= targets
    return files


def _address(path: Path) -> str:
    """All pages lie in one folder of the site."""
    if path == README:
        return "index.md"
    if path.parent == DOCS:
        return path.name
    return "-".join(path.relative_to(ROOT).parts).lstrip(".").removesuffix(".md") + ".md"


def _with_site_links(path: Path) -> tuple[str, set[Path]]:
    """Its page, and the files that this links to."""
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith((".", "__"))]
        links = "".join(f"- [{entry.name}]({_address(entry)})\n" for entry in entries)
        return f"# {name}\n\n{links}", set(entries)
    if path.suffix != ".md":
        return f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}````\n", set()
    targets = set()

    def on_the_site(link: re.Match[str]) -> str:
        target = (path.parent / link[0]).resolve()
        if not target.exists():
            logging.getLogger("mkdocs.hooks").warning("%s links to %s, which does not exist", name, link[0])
            return link[0]
        targets.add(target)
        return _address(target)

    return LINKED_PATH.sub(on_the_site, path.read_text(encoding="utf-8")), targets
