"""A rejected request is mended, or raises the right error."""

import asyncio
import json
import os
import sys
import time
from dataclasses import replace
from uuid import uuid4

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from jsonschema import Draft202012Validator
from PIL import Image

from multimodal_kit import Agent, adapters, errors
from multimodal_kit.messages import (
    Attachment,
    AudioPart,
    GenerateRequest,
    ImagePart,
    Message,
    ModelSettings,
    ToolSpec,
)
from tests.adapters.chat.fakes import Chat, Google, Messages, Responses, client

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 99_999}}}
WEATHER = ToolSpec("weather", "Get the weather.", CITY)
ASK = GenerateRequest(
    [Message.system("Be brief."), Message.user("Where is this?", ImagePart(key="a"))],
    {"a": Attachment(b"png", "image/png")},
    [WEATHER],
    ModelSettings(max_output_tokens=20_480),
)
PATHS = {"completions": Chat, "responses": Responses, "messages": Messages}


class Strict:
    """A provider of every API, which gives the error of the first rule that a body breaks.

    A rule is a function of the body and the path, an error body or message, and maybe a status.
    """

    def __init__(self, fake, *rules, model="new-model", **options):
        self.rules, self.bodies, self.paths, self.headers = rules, [], [], []
        # A new key, so that nothing is remembered from another test.
        self.options = {"api_key": uuid4().hex, "http_client": client(self.handle), **options}
        self.adapter = getattr(adapters, fake.kind)(model, **self.options)

    def handle(self, request):
        body, path = json.loads(request.content), request.url.path.rpartition("/")[2]
        self.bodies.append(body)
        self.paths.append(path)
        self.headers.append(request.headers)
        for breaks, error, *status in self.rules:
            if breaks(body, path):
                if not error.lstrip().startswith("{"):
                    error = json.dumps({"error": {"message": error}})
                return httpx.Response(*status or [400], content=error)
        server = PATHS.get(path, Google)()
        server.check = lambda body: None
        return server.handle(request)

    async def ask(self, request=ASK, *, stream=False, options=None, **settings):
        if options:
            settings["provider_options"] = {self.adapter.preset.name: options}
        request = replace(request, settings=replace(request.settings, **settings))
        if stream:
            return [event async for event in self.adapter.stream(request)][-1].response
        return await self.adapter.generate(request)


def at(body, path):
    for name in path.replace("[0]", ".0").split("."):
        body = body[0] if name == "0" else (body or {}).get(name)
    return body


def has(path, *values):
    return lambda body, _: at(body, path) in values if values else at(body, path) is not None


def says(words):
    return lambda body, _: words in json.dumps(body)


def always(body, path):
    return True


def nested(path, value):
    name, _, rest = path.partition(".")
    return {name: nested(rest, value) if rest else value}


def assert_nothing_is_lost(body):
    text = json.dumps(body)
    assert all(kept in text for kept in ("Be brief.", "Where is this?", "cG5n", '"weather"'))
    assert 'okens": ' in text
    assert body.get("store", False) is False


def provoke(row):
    """The rule by which a provider gives this row's error, and a request that breaks it."""
    action, _, target = row["remedy"].partition(":")
    path, _, _ = target.partition("=")
    sent = row["sent"] or {}
    if action == "other_endpoint":
        return (lambda _, route: route == "completions"), {"reasoning_effort": "low"}
    if row["kind"] == "tool_choice":
        return has("tool_choice"), {"tool_choice": "required"}
    if "tool's schema" in (row["note"] or ""):
        return (lambda body, _: '"maxLength": 9' in json.dumps(body["tools"])), {}
    if action == "schema_in_prompt":
        fields = ("response_format", "output_config.format", "generationConfig.responseMimeType")
        typed = replace(ASK, output_schema=CITY)
        return (lambda body, _: any(at(body, field) for field in fields)), {"request": typed}
    if "role" in path:
        return has(path, "system"), {}
    if action == "set":
        ((field, value),) = sent.items()
        return has(field, value), {"options": nested(field, value)}
    options = nested(path, sent.get(path, "HIGH" if "Level" in path else 300))
    if "max_tokens" in path:
        options["max_completion_tokens"] = None
    return has(path), {"options": options, "temperature": 0.2}


@pytest.mark.parametrize("stream", [False, True])
async def test_each_recorded_rejection_is_mended_or_raises_its_class(shared, stream):
    rows = json.loads((shared / "recorded-more/rejections.json").read_text(encoding="utf-8"))
    fakes = {"anthropic": Messages, "gemini": Google, "openai-responses": Responses}
    mended = 0
    for row in rows:
        fake, name = fakes.get(row["api"], Chat), row["id"]
        model = "claude-opus-4-6" if fake is Messages else "new-model"
        if row["remedy"] in ("none", "shrink") or row["api"] == "openai-images":
            server = Strict(fake, (always, row["body"], row["status"]), model=model)
            with pytest.raises(getattr(errors, row["error_class"])) as caught:
                await server.ask(stream=stream, temperature=0.2, reasoning_effort="low")
            # Any 429 is a RateLimitError, which is a ProviderError.
            kind = "RateLimitError" if row["status"] == 429 else row["error_class"]
            assert type(caught.value).__name__ == kind, name
            assert (caught.value.retryable, len(server.bodies)) == (row["retryable"], 1), name
            assert caught.value.out_of_credit == (row["kind"] == "quota"), name
            continue
        breaks, how = provoke(row)
        server = Strict(fake, (breaks, row["body"], row["status"]), model=model)
        for requests in (2, 3):  # the second call is right at once
            response = await server.ask(stream=stream, **how)
            assert len(server.bodies) == requests, name
            assert "adjusted" in {d.kind for d in response.degradations}, name
            assert_nothing_is_lost(server.bodies[-1])
        if row["remedy"].startswith("set:"):
            path, value = row["remedy"][4:].split("=")
            assert json.dumps(at(server.bodies[-1], path)).replace(" ", "") in (value, f'"{value}"')
        mended += 1
    assert (mended, len(rows)) == (24, 41)


def openai_error(message, param):
    return json.dumps({"error": {"message": message, "param": param}})


def validation_error(*place):
    problem = {"loc": ["body", *place], "msg": "Extra inputs are not permitted", "input": "secret"}
    return json.dumps({"object": "error", "message": {"detail": [problem]}})


THINKING = "generationConfig.thinkingConfig"
NONE, MAX = {"reasoning_effort": "none"}, {"reasoning_effort": "max"}
WORDINGS = [
    # The API, what is asked, the field, the provider's message, and what the field becomes.
    (
        Chat,
        NONE,
        "reasoning_effort",
        "`reasoning_effort` must be one of `low`, `medium`, or `high`",
        "low",
    ),
    (Chat, MAX, "reasoning_effort", "reasoning_effort: Input should be 'none' or 'high'", "high"),
    (
        Chat,
        MAX,
        "reasoning_effort",
        "Model new-model does not support parameter reasoningEffort.",
        None,
    ),
    (Chat, MAX, "reasoning_effort", '"new-model" does not support thinking', None),
    (
        Chat,
        MAX,
        "reasoning_effort",
        "Unrecognized request argument supplied: reasoning_effort",
        None,
    ),
    (
        Responses,
        NONE,
        "reasoning.effort",
        openai_error(
            "Unsupported value: 'none' is not supported with the 'new-model' model. "
            "Supported values are: 'medium', 'high', and 'xhigh'.",
            "reasoning.effort",
        ),
        "medium",
    ),
    (
        Responses,
        MAX,
        "reasoning.summary",
        openai_error(
            "Your organization must be verified to generate reasoning summaries.",
            "reasoning.summary",
        ),
        None,
    ),
    (
        Responses,
        {},
        "include",
        openai_error("Encrypted content is not supported with this model.", "include"),
        None,
    ),
    (
        Responses,
        {"max_output_tokens": 5},
        "max_output_tokens",
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= "
        "16, but got 5 instead.",
        16,
    ),
    (
        Google,
        NONE,
        f"{THINKING}.thinkingLevel",
        "Thinking level MINIMAL is not supported for this model",
        "LOW",
    ),
    (
        Google,
        NONE,
        f"{THINKING}.thinkingLevel",
        "Thinking level is unsupported: THINKING_LEVEL_MINIMAL",
        "LOW",
    ),
    (Google, MAX, THINKING, "Thinking is not enabled for this model", None),
    (
        Google,
        {},
        "generationConfig.maxOutputTokens",
        "Unable to submit request because it has a maxOutputTokens value of 20480 but the "
        "supported range is from 1 (inclusive) to 8193 (exclusive).",
        8192,
    ),
    (
        Google,
        {"temperature": 3},
        "generationConfig.temperature",
        "* GenerateContentRequest.generation_config.temperature: temperature must be in "
        "the range [0.0, 2.0].",
        2,
    ),
    (
        Google,
        {"options": {"generationConfig": {"presencePenalty": 1}}},
        "generationConfig.presencePenalty",
        "Penalty is not enabled for this model",
        None,
    ),
    (
        Google,
        {},
        "systemInstruction",
        "Developer instruction is not enabled for models/new-model",
        None,
    ),
    (
        Chat,
        {},
        "max_completion_tokens",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        8192,
    ),
    (
        Chat,
        {},
        "max_completion_tokens",
        "`max_completion_tokens` must be less than or equal to `16,384`",
        16384,
    ),
    (
        Chat,
        {},
        "max_completion_tokens",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is "
        "less than the `context_window` for this model",
        8192,
    ),
    (
        Chat,
        {},
        "max_completion_tokens",
        "too many tokens: max tokens must be less than or equal to 8192, the maximum output",
        8192,
    ),
    (Chat, {}, "max_completion_tokens", "max_tokens参数非法：限制数值范围[1,8192]", 8192),
    (Chat, {}, "messages[0].role", "Conversation roles must alternate user/assistant", "user"),
    (
        Chat,
        {"options": {"thinking": {"type": "x"}}},
        "thinking",
        "unknown field `thinking`, expected one of `messages`, `stream`, `stop` at line 1",
        None,
    ),
    (
        Messages,
        {"reasoning_effort": "low"},
        "output_config.effort",
        '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive" '
        'and "output_config.effort" to control thinking behavior.',
        "low",
    ),
    (Chat, {}, "max_completion_tokens", validation_error("max_completion_tokens"), None),
    (Chat, {"stream": True}, "stream_options", validation_error("stream_options"), None),
    (
        Chat,
        {"stream": True},
        "stream",
        openai_error("Your organization must be verified to stream this model.", "stream"),
        None,
    ),
    (
        Chat,
        {"temperature": 0.3},
        "temperature",
        "invalid temperature: only 1 is allowed for this model",
        None,
    ),
    (
        Chat,
        {"temperature": 1.8},
        "temperature",
        "temperature: Input should be less than or equal to 1.5",
        1.5,
    ),
    (Chat, {"stop": ["there"]}, "stop", "Argument not supported on this model: stop", None),
    (
        Chat,
        {"tool_choice": "weather"},
        "tool_choice",
        "Thinking mode does not support this tool_choice",
        None,
    ),
    (
        Chat,
        {"tool_choice": "none"},
        "tool_choice",
        'only "auto" is supported for tool_choice',
        None,
    ),
    (
        Chat,
        {"options": {"service_tier": "flex"}},
        "service_tier",
        "Invalid service_tier argument: flex is not available",
        None,
    ),
    (
        Messages,
        {"temperature": 0.3},
        "temperature",
        "`temperature` is deprecated for this model.",
        None,
    ),
    (Chat, {}, "stream", "This model only support stream mode, please enable the stream.", True),
    (Chat, {"options": {"n": 2}}, "n", "Invalid n value (currently only n = 1 is supported)", None),
    (Messages, {"temperature": 1.5}, "temperature", "temperature: range: 0..1", 1),
    (
        Messages,
        NONE,
        "thinking",
        '"thinking.type.disabled" is not supported for this model. Use '
        '"thinking.type.between_tools" instead.',
        {"type": "between_tools"},
    ),
    (
        Messages,
        MAX,
        "thinking",
        "`max_tokens` must be greater than `thinking.budget_tokens`.",
        None,
    ),
    (
        Messages,
        {},
        "system[0].cache_control",
        "system.0.cache_control: Extra inputs are not permitted",
        None,
    ),
]


@pytest.mark.parametrize(("fake", "how", "field", "error", "becomes"), WORDINGS)
async def test_other_wordings_are_mended(fake, how, field, error, becomes):
    server = Strict(fake, (lambda body, _: at(body, field) != becomes, error))
    response = await server.ask(**how)
    assert len(server.bodies) == 2
    assert [d.kind for d in response.degradations] == ["adjusted"]
    assert_nothing_is_lost(server.bodies[-1])


@pytest.mark.parametrize(
    ("fake", "error"),
    [
        (Responses, openai_error("Unsupported parameter: 'store'.", "store")),
        (Responses, "Store must be set to true"),
        (Chat, validation_error("store")),
        (Google, "Unknown name \"store\" at 'generation_config': Cannot find field."),
        (Responses, openai_error("Unsupported parameter: max_output_tokens", "max_output_tokens")),
        (Messages, "max_tokens: Extra inputs are not permitted"),
        (Chat, openai_error("tools is not supported in this model.", "tools")),
        (Chat, "new-model does not support tools"),
        (Chat, "max_tokens is too large: only 300 remain after 7892 input tokens"),
        (Chat, openai_error("Invalid 'messages[1].content': string too short.", "messages")),
        (Chat, "No endpoints match your data policy: provider.zdr is not supported"),
        (Chat, "Tool choice is required, but model did not call a tool"),
    ],
)
async def test_what_the_user_needs_is_never_given_up(fake, error):
    server = Strict(fake, (always, error))
    with pytest.raises(errors.ProviderError) as caught:
        await server.ask(options={"provider": {"zdr": True}}, tool_choice="required")
    assert (len(server.bodies), "secret" in str(caught.value)) == (1, False)


async def test_several_faults_are_mended_in_turn_up_to_a_bound_and_a_failure_teaches_nothing():
    names = [f"knob_{n}" for n in range(9)]
    server = Strict(Chat, *((has(name), f"Unknown parameter: '{name}'.") for name in names))
    with pytest.raises(errors.ProviderError, match="knob_5"):
        await server.ask(options=dict.fromkeys(names, 1))
    assert len(server.bodies) == 6
    response = await server.ask(options=dict.fromkeys(names[:5], 1))
    assert (len(server.bodies), len(response.degradations)) == (12, 5)


async def test_a_mend_lasts_an_hour_for_one_model_address_and_key(monkeypatch):
    rule = has("temperature"), "Unsupported parameter: 'temperature'. You said: a secret."
    first = Strict(Chat, rule)
    await first.ask(temperature=0)

    async def requests(**changes):
        server = Strict(Chat, rule, **{"api_key": first.options["api_key"], **changes})
        (degradation,) = (await server.ask(temperature=0.5)).degradations
        assert "temperature" in degradation.reason
        assert "secret" not in degradation.reason
        return len(server.bodies)

    assert await requests() == 1
    assert not (await first.ask()).degradations
    assert await requests(model="other") == await requests(api_key=uuid4().hex) == 2
    assert await requests(base_url="https://b.test/v1") == 2
    clock = time.monotonic
    for later, expected in ((3500, 1), (3700, 2)):
        monkeypatch.setattr(time, "monotonic", lambda later=later: clock() + later)
        assert await requests() == expected


async def test_a_remembered_mend_leaves_good_values_alone():
    server = Strict(
        Chat,
        (has("reasoning_effort", "max"), "reasoning_effort 'max' is not supported"),
        (has("max_completion_tokens", 20_480), "max_completion_tokens must be at most 4096"),
        (
            lambda body, _: "top_p" in body and "temperature" in body,
            "Use temperature or top_p, not both",
        ),
    )
    await server.ask(**MAX, temperature=0, options={"top_p": 0.5})
    response = await server.ask(reasoning_effort="low", max_output_tokens=99, options={"top_p": 1})
    assert (len(server.bodies), response.degradations) == (5, ())


HIGH = {"reasoning_effort": "high"}


@pytest.mark.parametrize(
    ("error", "field", "refused", "valid"),
    [
        (
            "`temperature` may only be set to 1 when thinking is enabled.",
            "temperature",
            {"temperature": 0, **HIGH},
            {"temperature": 0},
        ),
        (
            "Function tools with reasoning_effort are not supported",
            "reasoning_effort",
            HIGH,
            {"request": replace(ASK, tools=()), **HIGH},
        ),
        (
            "Invalid value for reasoning_effort",
            "reasoning_effort",
            {"reasoning_effort": "hi"},
            HIGH,
        ),
        (
            "Invalid type for 'seed': expected an integer",
            "seed",
            {"options": {"seed": "abc"}},
            {"options": {"seed": 1}},
        ),
        ("Invalid 'stop': array too long.", "stop", {"stop": list("vwxyz")}, {"stop": ["x"]}),
        (
            "tool_choice 'required' is incompatible with thinking enabled",
            "tool_choice",
            {"tool_choice": "required", **HIGH},
            {"tool_choice": "required"},
        ),
    ],
)
async def test_one_bad_request_does_not_change_valid_ones(error, field, refused, valid):
    server = Strict(Chat, (has(field), error))
    for requests in (2, 3):
        await server.ask(**refused)
        assert len(server.bodies) == requests
    server.rules = ()
    assert ((await server.ask(**valid)).degradations, field in server.bodies[-1]) == ((), True)


@pytest.mark.parametrize("field", ["no-log", "max_new_tokens"])
async def test_another_servers_privacy_option_or_cap_is_not_left_out(field):
    server = Strict(Chat, (has(field), openai_error(f"Unknown parameter: '{field}'.", field)))
    with pytest.raises(errors.ProviderError):
        await server.ask(options={field: 10}, max_output_tokens=None)


async def test_a_move_to_the_other_api_loses_no_option():
    server = Strict(Chat, (lambda _, path: path == "completions", "Use /v1/responses.", 404))
    with pytest.raises(errors.ProviderError):
        await server.ask(provider_options={"openai-chat": {"provider": {"zdr": True}}})
    assert server.paths == ["completions"]
    server = Strict(Responses, (lambda _, path: path == "responses", "No", 404), provider="xai")
    await server.ask()
    assert (server.paths[-1], server.bodies[-1]["store"]) == ("completions", False)


async def test_a_reference_into_a_flattened_union_still_resolves():
    members = [{"a": {"type": "string"}}, {"b": {"$ref": "#/anyOf/0/properties/a"}}]
    tool = ToolSpec("weather", "", {"anyOf": [{"properties": member} for member in members]})
    server = Strict(Messages)
    await server.ask(replace(ASK, tools=[tool]))
    validator = Draft202012Validator(server.bodies[0]["tools"][0]["input_schema"])
    assert (validator.is_valid({"b": "x"}), validator.is_valid({"b": 1})) == (True, False)


async def test_a_schemas_mend_holds_for_that_schema_alone():
    town = {"type": "object", "properties": {"town": {"type": "string", "minLength": 1}}}
    server = Strict(
        Chat,
        (
            lambda b, _: "city" in str(b.get("response_format")),
            "Invalid schema for response_format",
        ),
        (says('"maxLength": 9'), "Invalid schema for function 'weather': maxLength is too large"),
    )
    tools = [WEATHER, ToolSpec("news", "", town)]
    response = await server.ask(replace(ASK, tools=tools, output_schema=CITY))
    assert json.loads(response.message.text) == {"city": "Lima"}
    weather, news = (tool["function"]["parameters"] for tool in server.bodies[-1]["tools"])
    assert ("99999" in weather["properties"]["city"]["description"], news) == (True, town)
    other = await server.ask(
        replace(ASK, tools=[ToolSpec("weather", "", town)], output_schema=town)
    )
    assert ("response_format" in server.bodies[-1], other.degradations) == (True, ())


async def test_many_refused_tool_schemas_are_mended_within_the_bound():
    fields = ({f"field_{n}": {"type": "string", "format": "uri"}} for n in range(12))
    tools = [ToolSpec(f"t{n}", "", {"properties": f}) for n, f in enumerate(fields)]
    rules = [
        (lambda b, _, n=n: '"format"' in json.dumps(b["tools"][n]), f"tools.{n}.input_schema: bad")
        for n in range(12)
    ]
    server = Strict(Messages, *rules)
    for requests in (4, 5):
        await server.ask(replace(ASK, tools=tools))
        assert len(server.bodies) == requests


async def test_refused_reasoning_is_left_out_for_that_call_only():
    rule = says("Signed"), "messages.1.content.0: Invalid `signature` in `thinking` block"
    server = Strict(Messages, rule, model="claude-sonnet-5-5")
    answer = (await server.ask()).message
    request = replace(ASK, messages=[*ASK.messages, answer, Message.user("Why?")])
    for requests in (3, 5):
        assert "reasoning" in (await server.ask(request)).degradations[0].reason
        assert (len(server.bodies), "Hello there." in str(server.bodies[-1])) == (requests, True)


async def test_a_refused_beta_goes_with_its_header():
    error = "Unexpected value(s) `thinking-binding-controls` for the `anthropic-beta` header."
    server = Strict(Messages, (says("block_binding"), error), model="claude-sonnet-5-5")
    await server.ask()
    assert ["anthropic-beta" in headers for headers in server.headers] == [True, False]


USE_RESPONSES = openai_error(
    "Function tools with reasoning_effort are not supported for gpt-6-sol in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
    "reasoning_effort",
)


@pytest.mark.parametrize(
    ("error", "status"),
    [("Not Found", 404), ("The requested model 'x' is not supported with the Responses API.", 400)],
)
async def test_responses_gives_way_to_chat_completions(error, status):
    server = Strict(Responses, (lambda _, path: path == "responses", error, status))
    await server.ask()
    assert (server.paths, server.bodies[-1]["store"]) == (["responses", "completions"], False)


async def test_where_the_other_api_is_missing_the_setting_is_mended_instead():
    server = Strict(
        Chat,
        (lambda _, path: path == "responses", "Not Found", 404),
        (has("reasoning_effort", "high"), USE_RESPONSES),
    )
    await server.ask(reasoning_effort="high")
    assert (server.paths[-1], server.bodies[-1]["reasoning_effort"]) == ("completions", "none")


async def test_sound_is_not_moved_to_an_api_that_cannot_carry_it():
    server = Strict(Chat, (always, USE_RESPONSES))
    sound = {"a": Attachment(b"RIFF", "audio/wav")}
    with pytest.raises(errors.ProviderError):
        await server.ask(GenerateRequest([Message.user(AudioPart(key="a"))], sound))
    assert server.paths == ["completions"]


async def test_the_agent_reports_a_mend():
    server = Strict(Chat, (has("temperature"), "Unsupported parameter: 'temperature'"))
    reply = await Agent(server.adapter, settings=ModelSettings(temperature=0)).run("Hello")
    assert [(d.kind, d.model) for d in reply.degradations] == [("adjusted", "openai:new-model")]


@pytest.mark.parametrize(
    ("status", "error", "kind", "out_of_credit"),
    [
        (402, {"message": "Insufficient Balance"}, "ProviderError", True),
        (429, {"code": "credit_balance_exhausted"}, "RateLimitError", True),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "RateLimitError", True),
        (403, {"code": "AccountOverdueError"}, "ProviderError", True),
        (
            429,
            {"message": "You exceeded your current quota, check your billing details."},
            "RateLimitError",
            False,
        ),
        (
            403,
            {"message": "Content violates usage guidelines. SAFETY_CHECK_TYPE_BIO"},
            "ContentFilterError",
            False,
        ),
        (400, {"message": "Prompt exceeds max length"}, "ProviderOverflowError", False),
        (400, {"message": "Content Exists Risk"}, "ContentFilterError", False),
        (400, {"message": "qwen3-thinking does not take image input"}, "MediaRejectedError", False),
        (400, {"message": "tools.0.properties.image: missing field"}, "ProviderError", False),
        (403, {"message": "You do not have access to this model."}, "AuthenticationError", False),
        (
            400,
            {"message": "The request's total referenced files bytes are too large to be read"},
            "ProviderOverflowError",
            False,
        ),
        (
            400,
            {"message": "The input token count is 135538 but model only supports up to 32768"},
            "ProviderOverflowError",
            False,
        ),
        (
            400,
            {"message": "The document contains 1400 pages which exceeds the page limit"},
            "MediaRejectedError",
            False,
        ),
    ],
)
async def test_errors_are_told_apart_whatever_their_status(status, error, kind, out_of_credit):
    server = Strict(Chat, (always, json.dumps({"error": error}), status), max_retries=0)
    with pytest.raises(errors.ProviderError) as caught:
        await server.ask()
    assert (type(caught.value).__name__, caught.value.out_of_credit) == (kind, out_of_credit)
    assert caught.value.retryable == (status == 429 and not out_of_credit)
    assert caught.value.is_outage == (status == 429 or out_of_credit)


# The command, with OpenAI's address changed to that of the test's own server.
COMMAND = """
import dataclasses, os, runpy
from multimodal_kit.adapters import PRESETS
PRESETS["openai"] = dataclasses.replace(PRESETS["openai"], base_url=os.environ["ADDRESS"])
runpy.run_module("multimodal_kit", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("prefix", "paths"),
    [("openai", ["responses"]), ("openai-chat", ["completions", "responses"])],
)
async def test_the_command_answers_about_a_picture_where_gpt_6_refuses(prefix, paths, tmp_path):
    gpt_6 = Strict(
        Chat,
        (lambda body, path: path == "completions" and "tools" in body, USE_RESPONSES),
        (has("temperature"), "Unsupported parameter: 'temperature'"),
        (has("stop"), "Unsupported parameter: 'stop'"),
    )

    async def serve(request):
        sent = httpx.Request("POST", str(request.url), content=await request.read())
        answer = gpt_6.handle(sent)
        return web.Response(status=answer.status_code, body=answer.content)

    app = web.Application()
    app.router.add_post("/{path:.*}", serve)
    Image.new("RGB", (3000, 2000), "teal").save(tmp_path / "photo.jpg")
    async with TestServer(app, host="127.0.0.1") as server:
        address = {"ADDRESS": str(server.make_url("/v1")), "OPENAI_API_KEY": "made-up"}
        command = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", COMMAND, "chat", "--model", f"{prefix}:gpt-6-sol"),
            *("-a", "photo.jpg", "What is this?"),
            cwd=tmp_path,
            env={**os.environ, **address},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
        printed, _ = await command.communicate()
    assert (command.returncode, b"Hello there." in printed, gpt_6.paths) == (0, True, paths)
    assert all(part in json.dumps(gpt_6.bodies[-1]) for part in ("input_image", "view_asset"))
