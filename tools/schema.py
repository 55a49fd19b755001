"""Write the JSON Schema by which editors complete params.yaml. `reflectory check` is stricter."""

import json
from typing import Any

from blocks import CHECKOUT, all_blocks, meaning
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from reflectory.methods.attachment import Attachment
from reflectory.methods.base import all_methods, find_method
from reflectory.tasks.environments.settings import OPTIONS
from reflectory.workspace.scaffold import SCHEMA

Json = dict[str, Any]


class Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def reference(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}


def if_named(name: str, then: Json) -> Json:
    return {"if": {"properties": {"name": {"const": name}}, "required": ["name"]}, "then": then}


def any_method() -> Json:
    names = [{"const": name, "description": m.__doc__} for name, m in all_methods().items()]
    name = {"anyOf": [*names, {"type": "string", "pattern": r"\.py:\w+$"}]}
    keys = [if_named(name, reference(m.__name__)) for name, m in all_methods().items()]
    as_map = {"type": "object", "properties": {"name": name}, "required": ["name"], "allOf": keys}
    return {"anyOf": [name, as_map]}


def params_schema() -> Json:
    blocks = all_blocks()
    asked: Any = [(blocks[name], "validation") for name in sorted(blocks)]
    defined = models_json_schema(asked, schema_generator=Untitled)[1]["$defs"]
    for name, block in blocks.items():
        for key, field in defined[name].get("properties", {}).items():
            field["description"] = meaning(block, key) or block.__doc__
    for method in all_methods().values():
        if issubclass(method, Attachment):
            own, host = defined[method.__name__], find_method(method.usual_host["name"])
            own["properties"] = defined[host.__name__]["properties"] | own["properties"]
            own["required"].remove("host")
    defined["Method"] = any_method()
    defined["Environment"]["allOf"] = [
        if_named(name, {"properties": {"options": reference(options.__name__)}})
        for name, options in OPTIONS.items()
        if options.model_fields
    ]
    top = defined.pop("Recipe")
    top["properties"]["backend"]["anyOf"].append({"enum": ["local", "vllm"]})
    return {"$schema": "http://json-schema.org/draft-07/schema#", **top, "$defs": defined}


def as_text(schema: Json) -> str:
    """A block on each line, so that a diff shows which one changed."""
    blocks = (f"{json.dumps(name)}: {json.dumps(one)}" for name, one in schema["$defs"].items())
    top = json.dumps({key: value for key, value in schema.items() if key != "$defs"})
    return top[:-1] + ', "$defs": {\n' + ",\n".join(blocks) + "\n}}\n"


if __name__ == "__main__":
    (CHECKOUT / SCHEMA).write_text(as_text(params_schema()), encoding="utf-8")
