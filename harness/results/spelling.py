"""Messages name settings as a case file spells them. The caller of `harness.check` needs them as arguments."""

import re

_AS_ARGUMENTS = (
    (r"write (intermediates): (low|tf32)", r'\1="\2"'),
    (r"(padding): (finite)", r'\1="\2"'),
    (r"backward: false", "backward=False"),
    (r"outputs: \{([\w.]+): \{dtype: (\w+)\}\}", r'outputs={"\1": {"dtype": "\2"}}'),
    (r"outputs: \{([\w.]+): \{grad: false\}\}", r'outputs={"\1": {"grad": False}}'),
    (r"outputs: \{([\w.]+): \{undefined: FUNCTION\}\}", r'outputs={"\1": {"undefined": FUNCTION}}'),
)


def advised_arguments(message: str) -> list[str]:
    """The settings that a message offers as a way out."""
    found = []
    for in_yaml, in_python in _AS_ARGUMENTS:
        found += [match.expand(in_python) for match in re.finditer(in_yaml, message)]
    return list(dict.fromkeys(found))
