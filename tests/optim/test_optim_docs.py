import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples:
            exec(example, {})
