"""A JSON Schema of case files, for editors. It is lenient: `harness lint` has the last word.

It is not generated from the models, since those do not know their shorthands. A test keeps their keys the same.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from . import vocabulary

Schema = dict[str, Any]
_ANY: Schema = {}
_TEXT: Schema = {"type": "string"}
# An editor reads `2**15`, `$n` and `yes` as text.
_NUMBER: Schema = {"type": ["number", "string"]}
_MAPPING: Schema = {"type": ["object", "null"]}
_NAMES: Schema = {"pattern": "^([A-Za-z0-9_]+|<<)$"}


def _in_any_case(words: Iterable[str]) -> Schema:
    spellings = ("".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"[{c}]" for c in word) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}


def _word(words: Collection[str], spellings: Iterable[str] = ()) -> Schema:
    """An editor offers `words`."""
    return {"anyOf": [{"enum": list(words)}, _in_any_case(spellings or words)]}


def _some(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _keys(**keys: tuple[Schema, str]) -> Schema:
    properties = {name: {"description": text, "allOf": [schema]} for name, (schema, text) in keys.items()}
    # Some editors leave a YAML merge key in the mapping.
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": {"^<<$": {}},
        "additionalProperties": False,
    }


def _unless_mapping(short: Schema, mapping: Schema) -> Schema:
    return {"if": {"type": "object"}, "then": mapping, "else": short}


def _each(value: Schema) -> Schema:
    return {"type": "object", "propertyNames": _NAMES, "additionalProperties": value}


def _dtype(spellings: Mapping[str, str]) -> Schema:
    return _word(dict.fromkeys(spellings.values()), [*spellings, *(f"torch.{name}" for name in spellings)])


_SWITCH = {"anyOf": [{"type": "boolean"}, _in_any_case(("yes", "no", "on", "off"))]}
_BACKEND = {"anyOf": [{"enum": list(vocabulary.BACKENDS)}, _TEXT]}
_SUBJECTS = {
    "op": (_TEXT, "The function to check: file.py:name, package.module:name or torch.nn.functional.gelu"),
    "module": (_TEXT, "The torch.nn.Module class to check"),
    "optimizer": (_TEXT, "The optimizer class to check"),
}
_OVERRIDES = {
    "args": (_MAPPING, "Keyword arguments"),
    "backend": (_BACKEND, "How the subject is called"),
    "intermediates": (_ref("intermediates"), "The accuracy that is promised between inputs and outputs"),
    "rounding": (_word(("nearest", "stochastic")), "How a 16-bit output is rounded"),
    "tolerance": (_ref("tolerances"), "derived, exact, {rtol, atol} or {ulp}; or a mapping from dtype to these"),
}
_TOLERANCE = {
    "exact": (_SWITCH, "Equal to the correctly rounded reference"),
    "rtol": (_NUMBER, "Relative, against float64"),
    "atol": (_NUMBER, "Absolute, against float64"),
    "ulp": (_NUMBER, "In units of the last place"),
}
_TOLERANCE_WORD = _word(("derived", "exact"))

DEFINITIONS: dict[str, Schema] = {
    "dtype": _dtype(vocabulary.FLOAT_SPELLINGS),
    "any_dtype": _dtype(vocabulary.ANY_SPELLINGS),
    "suites": _some(_word(vocabulary.SUITES)),
    "layouts": _some(_word(vocabulary.LAYOUTS)),
    "promise": _word(vocabulary.PROMISES),
    "intermediates": _unless_mapping(
        _ref("promise"),
        _keys(forward=(_ref("promise"), "By default fp32"), backward=(_ref("promise"), "By default low")),
    ),
    "tolerance": _unless_mapping(_TOLERANCE_WORD, _keys(**_TOLERANCE)),
    "tolerances": _unless_mapping(
        _TOLERANCE_WORD,
        {
            **_keys(**_TOLERANCE),
            "propertyNames": {"anyOf": [{"enum": [*_TOLERANCE, "*"]}, _ref("dtype")]},
            "additionalProperties": _ref("tolerance"),
        },
    ),
    "input": _unless_mapping(
        _some(_NUMBER),
        _keys(
            shape=(_some(_NUMBER), "Sizes: numbers, names or expressions"),
            count=(_NUMBER, "Makes it a list of that many tensors"),
            keyword=(_SWITCH, "Pass it by its name"),
            grad=(_SWITCH, "Whether its gradient is checked"),
            dtype=(_ref("any_dtype"), "Its own dtype"),
            values=(_ref("suites"), "Its own value suites"),
            layouts=(_ref("layouts"), "Its own layouts"),
            range=(_some(_NUMBER), "Its domain: [low, high], ends included"),
            integers=(_some(_NUMBER), "Whole numbers: [low, high], high excluded"),
            data=(_ANY, "A literal"),
            file=(_TEXT, "x.npy, x.safetensors or x.safetensors:NAME"),
            make=(_TEXT, "A function (shape, rng, **sizes) that returns a tensor"),
        ),
    ),
    "output": _unless_mapping(
        {"type": "null"},
        _keys(
            dtype=(_ref("any_dtype"), "Its dtype, where that is not an input's"),
            tolerance=_OVERRIDES["tolerance"],
            indexes=(_TEXT, "The input that it indexes, so that ties pass"),
            dim=(_NUMBER, "The dimension that it indexes"),
            grad=(_SWITCH, "Whether it gets an upstream gradient"),
        ),
    ),
    "variant": _unless_mapping({"type": "null"}, _keys(**_SUBJECTS, **_OVERRIDES) | {"additionalProperties": True}),
    "example": _keys(
        inputs=(_MAPPING, "Literal values, by input"),
        args=_OVERRIDES["args"],
        upstream=(_ANY, "The gradient that flows into the output"),
        state=(_MAPPING, "An optimizer's state before the step"),
        steps=(_NUMBER, "How many steps an optimizer takes"),
        expect=(_ANY, "The answer, or a mapping of answers by output"),
        rtol=(_NUMBER, "How closely the reference must meet the answer"),
        atol=(_NUMBER, "How closely the reference must meet the answer"),
        raises=(_TEXT, "The exception that the subject must raise"),
        match=(_ANY, "What its message must hold"),
        description=(_ANY, "Free text"),
    ),
    "known": {
        **_keys(
            reason=(_ANY, "The fault of the subject that this accepts"),
            link=(_TEXT, "Where it is reported"),
            intermittent=(_SWITCH, "It depends on the processor or on chance, so the entry is never stale"),
            dtype=(_some(_ref("dtype")), "Only in these dtypes"),
            device=(_some(_TEXT), "Only on these devices"),
            variant=(_some(_NUMBER), "Only in these variants"),
            backend=(_some(_BACKEND), "Only with these backends"),
            comparison=(_some(_word(vocabulary.COMPARISONS)), "Only in this comparison"),
            output=(_some(_TEXT), "Only in these outputs"),
            values=(_ref("suites"), "Only with these value suites"),
            layout=(_ref("layouts"), "Only in these layouts"),
            where=(_some(_TEXT), "Only where these conditions hold"),
            kind=(_some(_word(vocabulary.KNOWN_KINDS)), "Only failures of these kinds"),
            max_ratio=(_NUMBER, "Only up to this multiple of the bound"),
            cpu_capability=(_some(_word(vocabulary.CPU_CAPABILITIES)), "Only with these instruction sets"),
            torch=(_NUMBER, "Only in these versions, such as '>=2.13,<2.15'"),
        ),
        "required": ["reason"],
    },
    "case": _keys(
        **_SUBJECTS,
        **_OVERRIDES,
        reference=({"type": ["string", "object"]}, "The same mathematics, or an update rule. Default: the subject"),
        inputs=(_each(_ref("input")), "The tensors, passed by position in this order. A list is a shape"),
        call=(_ANY, "The positional order, where other values come between the tensors"),
        dtypes=(_some(_ref("dtype")), "By default fp16, bf16 and fp32"),
        devices=(_some(_TEXT), "By default cpu and cuda"),
        min_depth=(_word(vocabulary.DEPTHS), "It runs only at this depth or a deeper one"),
        sweep=({"type": ["object", "array", "null"]}, "Values or limits of names; or a list of rows"),
        where=(_some(_TEXT), "Conditions on the names, such as k <= D"),
        variants=(_each(_ref("variant")), "Other implementations. Unknown keys are arguments"),
        values=(_ref("suites"), "The value suites to use"),
        layouts=(_ref("layouts"), "The layouts to use"),
        backward=(_SWITCH, "Whether gradients are checked"),
        summation=(_word(("usual", "textbook")), "textbook allows sums their worst-case error"),
        outputs=(_unless_mapping(_some(_TEXT), {"additionalProperties": _ref("output")}), "Names, or settings by name"),
        examples=(_some(_ref("example")), "Known answers"),
        known=(_some(_ref("known")), "Accepted failures"),
        mutates=(_some(_TEXT), "Inputs that the op may overwrite"),
        requires=(_some(_TEXT), "Modules without which the case is skipped"),
        tags=(_ANY, "Words for -k"),
        description=(_ANY, "Free text"),
        init=(_ANY, "The arguments that build the module"),
        train=(_SWITCH, "Run the module in training mode"),
        params=(_ANY, "An optimizer's parameter shapes, or its groups"),
        steps=(_NUMBER, "The length of an optimizer's main scenario, and of its drift"),
        wraps=({"type": ["string", "object"]}, "The optimizer inside a wrapper"),
        rename=(_MAPPING, "The rule's names for hyper-parameters, mapped to the subject's"),
        state=(_MAPPING, "The rule's names for state, mapped to the subject's"),
        master=(_TEXT, "The state that holds the master weights"),
        state_scale=(_TEXT, "The optimizer's attribute by which its stored state is multiplied"),
    ),
}

SCHEMA: Schema = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "title": "precision-harness case file",
    **_each(_ref("case")),
    "definitions": DEFINITIONS,
}
