"""The folders from which a check's subject and its reference import, where their files do not lie beside the case."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from .resolve import importing_from, module_names
from .sources import split_target


class CodeFolders:
    """For use while the modules of `home`, the case's folder, can be imported."""

    def __init__(self, home: Path, subject: object, reference: object) -> None:
        self._subject, self._reference = _folder_of(subject, home), _folder_of(reference, home)
        self._home = home
        self._others = [folder for folder in dict.fromkeys((self._reference, self._subject)) if folder != home]
        names = [name for folder in (home, *self._others) for name in module_names(folder)] if self._others else []
        # If two of them have a `helpers.py`, an import inside a function must find the one beside its own file.
        self._take_turns = len(names) > len(set(names))

    def for_check(self) -> AbstractContextManager[None]:
        return nullcontext() if self._take_turns else _importing_from_all(self._others)

    def for_stage(self, *, is_subject: bool) -> AbstractContextManager[None]:
        if not self._take_turns:
            return nullcontext()
        return _importing_from_all([self._home, self._subject if is_subject else self._reference])


def _folder_of(target: object, home: Path) -> Path:
    file = split_target(target)[0] if isinstance(target, str) else None
    folder = None if file is None else (home / file).parent.resolve()
    return home if folder is None or folder == home.resolve() else folder


@contextmanager
def _importing_from_all(folders: list[Path]) -> Iterator[None]:
    """The last comes first."""
    with ExitStack() as stack:
        for folder in dict.fromkeys(folders):
            stack.enter_context(importing_from(folder))
        yield
