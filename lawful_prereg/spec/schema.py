"""JSON Schemas of the files that users write."""

from typing import Any

from pydantic import TypeAdapter

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec.directions import DirectionsManifest
from lawful_prereg.spec.endpoints import EndpointsManifest
from lawful_prereg.spec.layers import LayersManifest
from lawful_prereg.spec.prompts import PromptsManifest
from lawful_prereg.spec.protocol import Protocol

KINDS: dict[str, Any] = {
    "protocol": Protocol,
    "prompts": PromptsManifest,
    "layers": LayersManifest,
    "directions": DirectionsManifest,
    "endpoints": EndpointsManifest,
}


def json_schema(kind: str | None) -> dict[str, Any]:
    """The JSON Schema of one kind of file or, with None, a schema that accepts any kind."""
    if kind is not None and kind not in KINDS:
        raise InvalidInput(f"there is no kind of file {show(kind)}; {hint(kind, KINDS)}")
    any_kind = Protocol | PromptsManifest | LayersManifest | DirectionsManifest | EndpointsManifest
    schema = TypeAdapter(KINDS[kind] if kind else any_kind).json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
