"""The interfaces that are not Python: commands, routes, MCP tools and the files that operators write."""

import json
from enum import Enum

from lasting.promises import ITSELF, giving

from secure_memory.cli import walk

_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems")
_LIMITS += ("maxItems", "pattern", "format")


def describe_commands(root):
    interface = {}
    for path, command in walk(root):
        own = [found for found in command.params if command is root or found not in root.params]
        arguments = [found for found in own if found.param_type_name == "argument"]
        members = {f"argument {place}": _usage(found) for place, found in enumerate(arguments, 1)}
        for option in own:
            if option not in arguments:
                members |= dict.fromkeys(option.opts + option.secondary_opts, _usage(option))
        is_group = hasattr(command, "commands") and not command.invoke_without_command
        interface[path] = {ITSELF: [] if is_group else ["runs"]} | members
    return interface


def _usage(parameter):
    if getattr(parameter, "is_flag", False):
        return ["flag"]
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    traits = [f"takes {choice}" for choice in getattr(parameter.type_descriptor, "choices", None) or ["a value"]]
    traits += ["repeats"] * (parameter.multiple or parameter.nargs == -1)
    traits += ["required"] * parameter.required + [f"default {default}"] * (default is not None)
    bounds = {"minimum": parameter.min, "maximum": parameter.max}
    return traits + [f"limit {name} {bound}" for name, bound in bounds.items() if bound is not None]


def describe_routes(document):
    schemas = _Schemas(document["components"]["schemas"])
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            members = {ITSELF: [f"operation {route['operationId']}"] + ["needs a credential"] * ("security" in route)}
            for found in route.get("parameters", ()):
                traits = schemas.traits(found["schema"], "takes") + ["required"] * found.get("required", False)
                members[f"{found['in']} {found['name']}"] = traits
            body = route.get("requestBody", {})
            for media, content in body.get("content", {}).items():
                traits = schemas.traits(content["schema"], "takes") + ["required"] * body.get("required", False)
                members[f"body {media}"] = traits
            for status, answer in route["responses"].items():
                for media, content in answer.get("content", {"empty": {}}).items():
                    members[f"{status} {media}"] = schemas.traits(content.get("schema", {}), "gives")
            schemas.interface[f"{method.upper()} {path}"] = members
    return schemas.interface


def describe_input(heading, schema):
    """For one JSON Schema of what a caller sends or writes."""
    schemas = _Schemas(schema.get("$defs", {}), prefix=f"{heading}:")
    schemas.add(heading, schema, "takes")
    return schemas.interface


class _Schemas:
    """Each named schema gets a heading for each direction that it travels in, since the rules differ."""

    def __init__(self, named, prefix=None):
        self.interface, self._named, self._prefix = {}, named, prefix

    def add(self, heading, schema, verb):
        members = self.interface[heading] = {}
        if "properties" not in schema:
            members[ITSELF] = self.traits(schema, verb)
        for name, field in schema.get("properties", {}).items():
            members[name] = self.traits(field, verb)
            if name in schema.get("required", ()):
                members[name].append("required" if verb == "takes" else "always there")

    def traits(self, schema, verb):
        choices = self._choices(schema, verb)
        if verb == "gives":
            return giving(choices, nothing="null")
        traits = [f"takes {choice}" for choice in choices]
        # A section's default is those of its fields, and grows with them.
        if "default" in schema and not ("$ref" in schema and isinstance(schema["default"], dict)):
            traits.append(f"default {json.dumps(schema['default'])}")
        parts = [schema, *schema.get("anyOf", ())]
        return traits + [f"limit {name} {part[name]}" for part in parts for name in _LIMITS if name in part]

    def _choices(self, schema, verb):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            heading = f"{self._prefix or ('request' if verb == 'takes' else 'answer')} {name}"
            if heading not in self.interface:
                self.add(heading, self._named[name], verb)
            return [name]
        if alternatives := schema.get("anyOf", schema.get("oneOf")):
            return [choice for part in alternatives for choice in self._choices(part, verb)]
        if "enum" in schema or "const" in schema:
            return [json.dumps(value) for value in schema.get("enum") or [schema["const"]]]
        kind = schema.get("type", "anything")
        if "properties" in schema:
            # An object that has no name of its own is known by its first field.
            self.add(heading := f"object with {next(iter(schema['properties']), 'nothing')}", schema, verb)
            return [heading]
        inner = [schema.get("items"), schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
        parts = [choice for part in inner if isinstance(part, dict) for choice in self._choices(part, verb)]
        return [f"{kind} of {choice}" for choice in parts] or [kind]
