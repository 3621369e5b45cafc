"""Tool and output schemas, in the form that each provider takes."""

import json
from dataclasses import replace
from enum import Enum
from typing import Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter, create_model

from multimodal_kit.messages import Box, ToolSpec
from tests.adapters.chat.fakes import FAKES, Chat, Google, Messages
from tests.adapters.chat.test_dialects import Cat, Dog, Home, Tree, sent
from tests.adapters.chat.test_rejections import ASK, Strict


def declared(body):
    (tool,) = body["tools"]
    tool = tool.get("functionDeclarations", [tool.get("function", tool)])[0]
    return tool.get("parameters") or tool.get("input_schema") or tool["parametersJsonSchema"]


async def as_tool(server, schema):
    return declared(await sent(server, tools=[ToolSpec("tool", "", schema)]))


def nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from nodes(inner)


@pytest.mark.parametrize("fake", FAKES)
async def test_a_union_at_the_top_becomes_an_object(fake):
    union = TypeAdapter(Cat | Dog).json_schema()
    union["oneOf"] = union.pop("anyOf")
    before = json.dumps(union)
    schema = await as_tool(fake(), union)
    assert not schema.keys() & {"oneOf", "anyOf", "allOf"}
    assert (list(schema["properties"]), schema["required"]) == (["kind", "title"], ["kind"])
    assert ("oneOf" in schema["description"], json.dumps(union)) == (True, before)
    for value in ({"kind": "cat", "title": "Kit"}, {"kind": "dog"}):
        jsonschema.validate(value, schema)


async def test_a_tool_with_no_fields_is_declared_as_each_provider_wants():
    schema = {"properties": None, "required": None}
    assert await as_tool(Chat(), schema) == {"type": "object", "properties": {}}
    assert await as_tool(Google(), schema) == {"type": "object"}


class Mark(BaseModel):
    at: tuple[int, str]
    const: Literal["x"]


@pytest.mark.parametrize("fake", FAKES)
async def test_a_tuple_has_items_and_gemini_gets_no_const(fake):
    fields = (await as_tool(fake(), Mark.model_json_schema()))["properties"]
    assert fields["at"]["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    assert fields["const"].get("enum") == (["x"] if fake is Google else None)
    assert ("const" in fields["const"]) == (fake is not Google)


async def test_definitions_are_written_out_for_a_model_that_is_not_shown_them():
    server = Chat("openai/gpt-oss-120b", provider="groq")
    schema = await as_tool(server, Home.model_json_schema())
    assert not any("$ref" in node for node in nodes(schema))
    assert schema["properties"]["boss"]["description"] == "Who rules."
    jsonschema.validate(
        {"branches": [{"branches": []}]}, await as_tool(server, Tree.model_json_schema())
    )


class Mood(Enum):
    CALM = "calm"


class Portrait(BaseModel):
    mood: Mood = Field(description="How the sitter feels.")
    pet: Dog = Field(description="The animal beside them.")
    face: Box = Field(description="Around the face.")


@pytest.mark.parametrize("server", [*FAKES, lambda: Chat("qwen", provider="vllm")])
async def test_a_description_beside_a_reference_reaches_the_model(server):
    server = server()
    body = await sent(server, schema=Portrait.model_json_schema())
    hidden = server.adapter.preset.name == "vllm"  # it makes a grammar, and shows the model nothing
    shown = json.dumps(body["messages"] if hidden else body)
    assert all(field.description in shown for field in Portrait.model_fields.values())
    if not hidden:
        assert "JSON Schema:" not in shown
        assert all(len(node) == 1 for node in nodes(body) if "$ref" in node)


@pytest.mark.parametrize(("field", "most"), [((int | None, ...), 16), ((int, 0), 24)])
async def test_anthropic_is_sent_no_schema_over_its_limits(field, most):
    async def is_enforced(model, count):
        output = create_model("Wide", **{f"f{n}": field for n in range(count)})
        return "output_config" in await sent(Messages(model), schema=output.model_json_schema())

    assert await is_enforced("claude-sonnet-5-5", most)
    assert not await is_enforced("claude-sonnet-5-5", most + 1)
    assert await is_enforced("claude-sonnet-5-6", most + 1)


def with_values(inner):
    """Pairs of a schema and a value that follows it, made from smaller such pairs."""
    some = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        inner.map(lambda p: ({"type": "array", "items": p[0], "minItems": 1}, [p[1]])),
        some.map(
            lambda ps: ({"type": "array", "prefixItems": [s for s, _ in ps]}, [v for _, v in ps])
        ),
        some.map(lambda ps: ({"anyOf": [s for s, _ in ps]}, ps[-1][1])),
        inner.map(lambda p: ({"allOf": [p[0]]}, p[1])),
        inner.map(lambda p: ({"type": "object", "properties": {"items": p[0]}}, {"items": p[1]})),
    )


LEAVES = [({"const": 1}, 1), ({"type": "string"}, ""), ({"type": "array"}, [1]), (True, None)]
LEAVES += [({"$ref": "#/$defs/Count", "description": "How many."}, 3)]


@given(
    pair=st.recursive(st.sampled_from(LEAVES), with_values, max_leaves=6),
    fake=st.sampled_from(FAKES),
    rejections=st.integers(0, 1),
)
async def test_a_rewritten_schema_allows_what_the_original_did(pair, fake, rejections):
    member = {"properties": {"field": pair[0]}, "required": ["field"]}
    schema = {"oneOf": [member, {"required": ["other"]}], "$defs": {"Count": {"type": "integer"}}}
    server = Strict(fake, (lambda *_: len(server.bodies) <= rejections, "Invalid tool schema"))
    await server.ask(replace(ASK, tools=[ToolSpec("tool", "", schema)]))
    rewritten = declared(server.bodies[-1])
    jsonschema.validate({"field": pair[1]}, rewritten)
    assert all("items" in node for node in nodes(rewritten) if node.get("type") == "array")
