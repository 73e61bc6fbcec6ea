"""The launch of an autotuned kernel. Times on a CPU say nothing, so a config is chosen without them."""

import zlib
from typing import Any

from .launch import FailedStaticAssert
from .record import Interpretation


def launch_tuned(tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any], record: Interpretation) -> None:
    """Each value of the tuning key gets its own config. The tuner's cache stays as it is, since it may serve a GPU."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    arguments = tuner.nargs | keywords
    configs = _distinct_configs(tuner, keywords)
    key = [arguments[name] for name in tuner.keys if isinstance(arguments.get(name), int | float | str)]
    first = (zlib.crc32(repr(key).encode()) + record.config_offset) % len(configs)
    waiting = configs[first:] + configs[:first]
    try:
        while waiting:
            config = tuner.best_config = waiting.pop(0)
            if config.pre_hook is not None:
                config.pre_hook(arguments | config.all_kwargs())
            try:
                tuner.fn.run(*args, **keywords, **config.all_kwargs(), warmup=False)
                return
            except FailedStaticAssert:
                if not waiting:
                    raise
    finally:
        tuner.nargs = None
        if len(configs) > 1 and record.is_subject:
            settings = " ".join(f"{name}={value}" for name, value in config.kwargs.items())
            record.configs[f"{tuner.base_fn.__name__}({settings})"] = None
            record.most_configs = max(record.most_configs, len(configs))


def _distinct_configs(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
    """Of those that pruning leaves. Two that differ only for the compiler, as in `num_warps`, count as one."""
    configs = tuner.prune_configs({**keywords, "warmup": False}) if len(tuner.configs) > 1 else tuner.configs
    distinct: dict[str, Any] = {}
    for config in configs:
        parameters = {name: value for name, value in config.all_kwargs().items() if name in tuner.arg_names}
        distinct.setdefault(repr((config.kwargs, parameters, config.pre_hook)), config)
    return list(distinct.values())
