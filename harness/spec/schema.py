"""The JSON Schema of case files, for editors. pydantic makes it from the models.

It is lenient, since an editor reads YAML more plainly than the harness does: `harness lint` has the last word.
"""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from .case import Case
from .fields import Name, word_schema

Schema = dict[str, Any]


class _Lenient(GenerateJsonSchema):
    def int_schema(self, schema: Any) -> Schema:
        # An editor reads `2**15` and `$n` as text.
        return {"type": ["number", "string"]}

    float_schema = int_schema

    def bool_schema(self, schema: Any) -> Schema:
        return {"anyOf": [{"type": "boolean"}, word_schema(("yes", "no", "on", "off"))]}

    def tuple_schema(self, schema: Any) -> Schema:
        """One value may stand wherever a list is expected."""
        item = self.generate_inner(schema["items_schema"][0])
        return {"anyOf": [item, {"type": "array", "items": item}]}

    def dict_schema(self, schema: Any) -> Schema:
        names, values = self.generate_inner(schema["keys_schema"]), self.generate_inner(schema["values_schema"])
        return {"type": ["object", "null"], "propertyNames": names, "additionalProperties": values}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        model, mapping = schema["cls"], super().model_schema(schema)
        mapping["additionalProperties"] = model.has_free_keys
        # Some editors leave a YAML merge key in the mapping.
        mapping["patternProperties"] = {"^<<$": {}}
        if model is Case:
            # A file gives the name as the case's key.
            del mapping["properties"]["name"], mapping["required"]
        if model.shorthand is None:
            return mapping
        return {"if": {"type": "object"}, "then": mapping, "else": model.shorthand}


def case_file_schema() -> Schema:
    schema = TypeAdapter(dict[Name, Case]).json_schema(schema_generator=_Lenient, ref_template="#/definitions/{model}")
    schema["definitions"] = schema.pop("$defs")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "precision-harness case file", **schema}
