"""The API's description, made from the catalog."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any, Final

import msgspec

from relay.admin.operations import catalog
from relay.admin.operations.catalog import AnyOperation
from relay.admin.operations.decoding import fields_of
from relay.admin.operations.requests import Request
from relay.admin.operations.results import Failure, File, Health
from relay.core.model import State

OWN_PATH: Final = "/v1/openapi.json"
EXPORT_PATH: Final = "/v1/suppressions/export"
_TEXT: Final = {"type": "string"}
_NULL: Final = {"type": "null"}

Json = dict[str, Any]


def describe(operations: Collection[AnyOperation]) -> Json:
    types = [Failure, Health, *(kind for one in operations for kind in (one.request, one.result))]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    reference = dict(zip(types, references, strict=True))
    failure = _content("What went wrong.", reference[Failure])
    for kind, has_body in {one.request: one.has_body for one in operations}.items():
        _add_other_spellings(schemas, kind, in_body=has_body)
    paths: dict[str, Json] = {}
    for operation in operations:
        entry = paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "operationId": operation.name.replace(".", "_"),
            "summary": operation.summary,
            "description": "For the admin or a user." if operation.for_users else "For the admin.",
            "responses": {
                str(operation.status): _content("The file.", {}, "*/*")
                if operation.result is File
                else _content("Done.", reference[operation.result]),
                "default": failure,
            },
        }
        entry |= _inputs(operation, reference[operation.request], schemas[operation.request.__name__])
    if catalog.REPORT in operations:
        paths[catalog.REPORT.path]["get"]["responses"]["200"]["content"]["text/csv"] = {"schema": _TEXT}
    health = _content("Whether new mail can be stored.", reference[Health])
    others = {
        EXPORT_PATH: ("suppressions_export", "The whole list.", {"200": _content("CSV.", _TEXT, "text/csv")}),
        "/metrics": ("metrics", "For Prometheus.", {"200": _content("The metrics.", _TEXT, "text/plain")}),
        "/healthz": ("health", "Needs no token.", {"200": health, "503": health}),
        "/livez": (
            "liveness",
            "Needs no token.",
            {"200": _content("The process works.", {"type": "object"})},
        ),
    }
    for path, (name, summary, responses) in others.items():
        paths[path] = {"get": {"operationId": name, "summary": summary, "responses": responses}}
    paths["/healthz"]["get"]["security"] = paths["/livez"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "relay", "version": version("relay-mta")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _add_other_spellings(schemas: Json, kind: type[Request], *, in_body: bool) -> None:
    """What `decoding` takes beyond a field's own type: `all` for a state, a string for a list, and null."""
    properties = schemas[kind.__name__]["properties"]
    for field in fields_of(kind):
        own = properties[field.key]
        if field.holds_requests:
            _add_other_spellings(schemas, field.item, in_body=in_body)
        if field.item is State:
            own["items"] = {"enum": [*(state.value for state in State), "all"]}
        if in_body and not field.required and _NULL not in own.get("anyOf", ()):
            notes = {name: own.pop(name) for name in ("description", "default") if name in own}
            alone = [own["items"]] if field.holds_words else []
            properties[field.key] = notes | {"anyOf": [own, *alone, _NULL]}


def _inputs(operation: AnyOperation, reference: Json, schema: Json) -> Json:
    in_path = [name for name in schema["properties"] if f"{{{name}}}" in operation.path]
    parameters = [
        {
            "name": name,
            "in": "path" if name in in_path else "query",
            "required": name in schema["required"],
            "description": field.get("description", ""),
            "schema": field,
        }
        for name, field in schema["properties"].items()
        if name in in_path or not operation.has_body
    ]
    if not operation.has_body:
        return {"parameters": parameters}
    required = [name for name in schema["required"] if name not in in_path]
    inputs: Json = {}
    if in_path:
        others = {name: field for name, field in schema["properties"].items() if name not in in_path}
        inputs["parameters"], reference = parameters, schema | {"properties": others, "required": required}
    inputs["requestBody"] = _content("The request.", reference) | {"required": bool(required)}
    if operation is catalog.IMPORT:
        inputs["requestBody"]["content"]["text/csv"] = {"schema": _TEXT}
        reason = {"name": "reason", "in": "query", "description": "With text/csv: as in the JSON request."}
        inputs["parameters"] = [reason | {"schema": schema["properties"]["reason"]}]
    if operation is catalog.SUBMIT:
        inputs["parameters"] = [{"name": "Idempotency-Key", "in": "header", "schema": _TEXT}]
    return inputs


def _content(description: str, schema: Json, media_type: str = "application/json") -> Json:
    return {"description": description, "content": {media_type: {"schema": schema}}}
