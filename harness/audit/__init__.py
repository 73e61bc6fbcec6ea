"""`pytest --harness-audit`: measures the comparisons that a test suite already makes.

It never imports torch or NumPy before the suite does, since a `conftest.py` may set their environment first.
"""

import pytest

from .observer import Observer
from .watch import Watch

_OBSERVER = "harness-audit-observer"


def start(config: pytest.Config) -> None:
    """Before any `conftest.py` is imported, since one may keep an assertion under a name of its own."""
    if config.pluginmanager.has_plugin(_OBSERVER):
        return
    observer = Observer(config.rootpath)
    config.pluginmanager.register(observer, _OBSERVER)
    config.add_cleanup(Watch(observer.see, observer.complain).stop)


def configure(config: pytest.Config) -> None:
    start(config)
    if not hasattr(config, "workerinput"):
        # Workers do without the stored records and the reports, which are slow to import.
        from .reporter import Reporter

        config.pluginmanager.register(Reporter(config), "harness-audit-reporter")
