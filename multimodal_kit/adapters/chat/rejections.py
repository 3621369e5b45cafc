"""Reads a provider's rejection of a request, and proposes the one change that should mend it.

No list of messages would stay complete, so the rules look for what most rejections have in common:
they name a field that we sent, and often a bound or the values that would do. Each rule proposes
adjustments, the gentlest first, and the caller takes the first that it has not tried. A wrong guess
costs one more rejected request, which is free, and nothing is remembered unless a call succeeds.

No rule removes the user's text, media, tools or output cap, or a field that protects their data.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from multimodal_kit.adapters.catalog import EFFORTS, nearest_effort
from multimodal_kit.adapters.chat.adjustments import (
    Adjustment,
    FieldEdit,
    FieldPath,
    Traits,
    Workaround,
    value_at,
)
from multimodal_kit.adapters.chat.encoder import Encoder, Json, fingerprint
from multimodal_kit.adapters.chat.schemas import rewritten
from multimodal_kit.errors import ProviderError

_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_EFFORT_FIELDS = ("reasoning_effort", "effort", "thinkingLevel")
_STOP_FIELDS = ("stop", "stop_sequences", "stopSequences")
_OUTPUT_SCHEMA_FIELDS = ("response_format", "format", "responseMimeType", "responseJsonSchema")
# Fields that the library adds inside messages and tools, and that a request can do without.
_MARKUP = (
    "cache_control",
    "detail",
    "extra_content",
    "phase",
    "reasoning_content",
    "reasoning_details",
    "strict",
)
_UNTOUCHABLE = (
    # What the user said, what they gave the model to work with, and what they asked it for.
    r"model|messages|input|contents|system|systemInstruction|instructions|tools|prompt|documents"
    r"|conversation|previous_response_id|cachedContent|container|mcp_servers"
    r"|modalities|responseModalities|audio|speechConfig|(json_)?schema"
    # What keeps their data private, or the answer safe.
    r"|store|provider|.*(retention|zdr|geo|region|collection|safety|moderation|guardrail|logging).*"
    r"|.*(no.?log|priva).*"
)
# A one-word name may be plain English ("type", "text"). These are not, even without quotes.
_DISTINCTIVE = r"temperature|thinking|reasoning|effort|stop|seed|stream|logprobs|verbosity|summary"
_INTRODUCES_A_NAME = r"['\"`]|(?:invalid|unsupported|parameter|argument|field):? "
# Other words by which providers refer to a field.
_SYNONYMS = {
    r"reasoning(_effort)?|thinking(Config)?": r"thinking|reasoning",
    r"thinkingBudget|budget_tokens": r"budget",
    r"thinkingLevel|effort": r"reasoning.effort|thinking.level",
    r".*penalty": r"penalt(y|ies)",
    r"stream": r"streaming",
    r".*logprobs": r"log.?probs",
    r"n|candidateCount": r"candidates|choices",
    r"stop.*": r"stop",
    r"include": r"encrypted.content",
    r"block_binding": r"anthropic-beta",
    r"max.*tokens": r"max\w*[ _]tokens|(output|completion) tokens",
}
_UNSUPPORTED = (
    r"unsupported|(not|n't) (\w+ )?(support|allow|permit|enabled|available|accept|compatible)"
    r"|unknown|unrecogni[sz]ed|unexpected|extra|deprecated|no longer"
)
# The request was fine: the model is gone, or it wrote something that its provider then refused.
_NOT_THE_REQUEST = (
    r"model_not_found|decommissioned|tool_use_failed|json_validate_failed|failed_generation"
    r"|did not call a tool|tool call validation failed"
)
_NUMBER = r"(?<![\w.])(-?\d{1,3}(?:,\d{3})+(?!\d)|-?\d+(?:\.\d+)?)(?![\w-])"
_ABOUT_RANGE = (
    r"[<>]|at (most|least)|(max|min)imum|less|greater|range|between|too \w+|exceed|limit|范围"
)
_ANY_CAP = r"max\w*(tokens|length)|n(um)?_predict"
_ABOUT_VALUE = r"invalid.(type|value)|expected an? |should be a valid|wrong type"
# What an error may give as the circumstance in which a setting is refused.
_CONDITIONS = {"tools": r"\b(tools|functions?)\b", "reasoning": r"thinking|reasoning"}
_SMALL_CAP = 64  # a cap is raised to a provider's minimum only if that costs next to nothing


def adjustment_for(
    error: ProviderError, encoder: Encoder, body: Json, tried: Sequence[Adjustment]
) -> Adjustment | None:
    """What to change in the request that `encoder` wrote as `body`, if anything might help."""
    mendable = type(error) is ProviderError and error.status in (400, 404, 405, 422)
    if not mendable or error.out_of_credit or re.search(_NOT_THE_REQUEST, str(error), re.I):
        return None
    rejection = _Rejection(error, encoder, body, tried)
    for rule in (_other_api, _streaming, _tool_choice, _schemas, _history, _settings):
        for adjustment in rule(rejection):
            useful = isinstance(adjustment, Workaround) or adjustment.apply(body)
            if useful and adjustment not in tried:
                return adjustment
    return None


def conditions_for(adjustment: Adjustment, error: ProviderError, traits: Traits) -> Traits:
    """Those of a request's traits that its error mentions. The mend is not for requests without them."""
    if adjustment == Workaround("other_api"):  # going back and forth would lose the reasoning
        return frozenset()
    return frozenset(name for name in traits if re.search(_CONDITIONS[name], error.detail, re.I))


class _Rejection:
    """An error, beside the request that caused it."""

    def __init__(
        self, error: ProviderError, encoder: Encoder, body: Json, tried: Sequence[Adjustment]
    ) -> None:
        self.status, self.param = error.status, error.param or ""
        self.encoder, self.body, self.tried = encoder, body, tried
        # A link or the model's name may hold any word or number, as "grok-4-reasoning" does.
        noise = rf"https?://\S+|(?<![\w-]){re.escape(encoder.target.model)}(?![\w-])"
        self.text = re.sub(noise, "", error.detail).replace('\\"', '"')
        if self.says("unknown field"):  # serde goes on to list the fields that are not at fault
            self.text = re.sub(r"expected (one of )?(`\w+`(, | or )?)+", "", self.text)
        self.is_about_history = self.says(r"\b(messages|input|contents)[.\[]\d")
        ranks = {path: rank for path in _setting_paths(body) if (rank := self._mention(path))}
        self.named = sorted(ranks, key=ranks.__getitem__)
        """The settings in the body that the error mentions, the likeliest culprit first."""

    def says(self, pattern: str) -> bool:
        return re.search(pattern, f"{self.text} {self.param}", re.I) is not None

    def _mention(self, path: FieldPath) -> tuple[int, int, int] | None:
        """How plainly the error names a field, as a key that sorts the plainest first."""
        if self.param == ".".join(path) or self.param == path[-1]:
            return 0, 0, 0
        for start in range(len(path)):
            words = re.findall(r"[A-Z]?[a-z0-9]+", " ".join(path[start:]))
            name = r"[\W_]?".join(words)  # so that top_p, topP and "top p" are one name
            named = rf"({_INTRODUCES_A_NAME})?\b{name}\b(:)?"
            found = words and re.search(named, self.text, re.I | re.ASCII)  # Chinese has no spaces
            if found and (found[1] or found[2]):
                return 1, found.start(), -len(words)
            if found and (len(words) > 1 or re.fullmatch(_DISTINCTIVE, name)):
                return 2, found.start(), -len(words)
        for field, synonym in _SYNONYMS.items():
            if re.fullmatch(field, path[-1], re.I) and self.says(rf"(?a)\b({synonym})\b"):
                return 3, 0, -len(path)
        return None


def _setting_paths(node: Mapping[str, Any], parent: FieldPath = ()) -> Iterator[FieldPath]:
    for name, value in node.items():
        if not re.fullmatch(_UNTOUCHABLE, name, re.I):
            yield (*parent, name)
            if isinstance(value, Mapping) and name != "responseJsonSchema":
                yield from _setting_paths(value, (*parent, name))


def _other_api(rejection: _Rejection) -> Iterator[Adjustment]:
    """The model, or something asked of it, is served only by the other of OpenAI's two APIs."""
    chat, responses = r"chat\W?completions?|chat model", r"/responses|responses (api|endpoint)"
    on_responses = rejection.encoder.target.api == "openai-responses"
    this, other = (responses, chat) if on_responses else (chat, responses)
    blames_a_field = rejection.named or rejection.is_about_history
    wrong_for_model = rejection.says(this) and rejection.says(f"model|{_UNSUPPORTED}")
    no_such_route = (
        on_responses
        and rejection.status in (404, 405)
        and not rejection.says(r"model|deployment|item|file")
    )
    if rejection.says(other) or (wrong_for_model and not blames_a_field) or no_such_route:
        yield Workaround("other_api")


def _streaming(rejection: _Rejection) -> Iterator[Adjustment]:
    """Some models only stream, and some providers insist on it for a long answer."""
    if not rejection.body.get("stream") and rejection.says(r"\bstream(ing)?\b"):
        yield Workaround("only_streaming")


def _tool_choice(rejection: _Rejection) -> Iterator[Adjustment]:
    settings = rejection.encoder.settings
    names_it = r"tool.?(choice|config)|function.?calling.?(config|mode)|forc\w+ (function|tool)"
    if settings.tool_choice and rejection.encoder.request.tools and rejection.says(names_it):
        yield Workaround("tool_choice_in_words", frozenset({fingerprint(settings.tool_choice)}))


def _schemas(rejection: _Rejection) -> Iterator[Adjustment]:
    """A schema is too rich for the provider. Errors often do not say which schema, or say wrongly."""
    encoder, tools = rejection.encoder, rejection.encoder.request.tools
    index = re.search(
        r"(?:declarations|tools(?!.*declarations))[.\[](\d+)", f"{rejection.param} {rejection.text}"
    )
    blamed = [tool for tool in tools if rejection.says(rf"['\"`]{re.escape(tool.name)}['\"`]")]
    blamed = list(tools[int(index[1]) :][:1]) if index else blamed
    names_output = rejection.says(
        r"response.?(format|mime|(json.?)?schema)|(output_config|text|output).format"
        r"|json.(mode|output)|json_schema|structured.output|controlled generation"
    )
    names_a_schema = rejection.says(
        r"schema|grammar|\.parameters|parameters\.|\b(any|one|all)_?Of\b|\$ref|union type"
        r"|optional parameters|function.?declaration"
    )
    if encoder.schema is not None and (names_output or (names_a_schema and not blamed)):
        yield Workaround("output_schema_in_prompt", encoder.output_schema_scope)
    if not names_a_schema or (names_output and not blamed):
        return
    # An MCP server with one such tool often has many, and tries are few.
    earlier = [a for a in rejection.tried if isinstance(a, Workaround) and "tool_schema" in a.kind]
    groups = [tools, blamed] if len(earlier) > 1 else [blamed, tools]
    for group in filter(None, groups):
        scope = frozenset(fingerprint(tool.parameters) for tool in group)
        if any(encoder.tool_schema(tool) != rewritten(tool.parameters, "plain") for tool in group):
            yield Workaround("plain_tool_schema", scope)
        if group is blamed or len(tools) == 1 or not blamed:
            yield Workaround("tool_schema_in_words", scope)


def _history(rejection: _Rejection) -> Iterator[Adjustment]:
    """The provider objects to how the messages are written, and not to what they say."""
    encoder, messages = rejection.encoder, rejection.encoder.request.messages
    system_role = (
        r"['\"`](system|developer)['\"`]|(system|developer).?(role|instruction|message|prompt)"
        r"|\binstructions\b|only user and assistant|roles must alternate"
    )
    has_system = encoder.note or any(message.role == "system" for message in messages)
    if has_system and rejection.says(system_role):
        yield Workaround("system_as_user")
    if encoder.documents and rejection.says(r"\bcitations?\b"):
        yield Workaround("no_citations")
    if rejection.says(f"{_UNSUPPORTED}|invalid value"):
        for name in _MARKUP:
            if rejection.says(rf"[.'\"`]{name}\b" if name.isalpha() else name):
                yield FieldEdit((name,), "strip")
    stale_reasoning = (
        r"signature|encrypted.content|thinking\W{1,2}block|type 'reasoning'|item with id"
        r"|container|server_tool_use|(search|execution|fetch)_(tool_result|call)|interpreter_call"
    )
    replays = any(encoder.own(p) for m in messages if m.role == "assistant" for p in m.parts)
    if replays and rejection.says(stale_reasoning) and rejection.param != "include":
        yield Workaround("no_reasoning_replay")


def _settings(rejection: _Rejection) -> Iterator[Adjustment]:
    """The error names a setting: change its value if the error says how, or else do without it."""
    named, encoder = rejection.named, rejection.encoder
    if rejection.is_about_history:
        return
    exclusive = rejection.says(r"\bboth\b|together|only one|mutually|at the same time")
    if exclusive and len(named) > 1 and _can_drop(rejection, named[1]):
        yield FieldEdit(named[1], "drop", beside=named[0])
    for path in named:
        name, value = path[-1], value_at(rejection.body, path)
        if name in _OUTPUT_CAPS:
            yield from _output_cap(rejection, path, value)
        elif name == "stream":
            yield Workaround("no_streaming")
        elif name in _STOP_FIELDS and encoder.settings.stop:
            only_these = rejection.says(_ABOUT_RANGE) or rejection.says(_ABOUT_VALUE)
            yield Workaround("local_stop", encoder.stop_scope if only_these else frozenset())
        elif encoder.schema is not None and _holds(path, value, "|".join(_OUTPUT_SCHEMA_FIELDS)):
            if name != "generationConfig":
                yield Workaround("output_schema_in_prompt", encoder.output_schema_scope)
        elif name in _EFFORT_FIELDS and str(value).lower() in EFFORTS:
            yield _effort(rejection, path, value)
        elif _can_drop(rejection, path):
            yield from _other_setting(rejection, path, value)


def _output_cap(rejection: _Rejection, path: FieldPath, cap: Any) -> Iterator[Adjustment]:
    """The cap may be lowered, or sent under its other name. It is never left out."""
    # What one long prompt leaves room for is no limit of the model's.
    of_this_prompt = rejection.says(r"(input|prompt) (tokens|length)|remaining")
    if isinstance(cap, int) and rejection.says(_ABOUT_RANGE) and not of_this_prompt:
        limits = []
        for found in re.finditer(_NUMBER + r"( \(exclusive\))?", rejection.text):
            number = int(_to_number(found[1])) - bool(found[2])
            if 256 <= number < cap and number != rejection.status:
                limits.append(number)
        if limits:
            yield FieldEdit(path, "at_most", max(limits))
        if (least := _bounds(rejection.text)[0]) and least <= _SMALL_CAP:
            yield FieldEdit(path, "at_least", int(least))
    if rejection.says(_UNSUPPORTED):
        # A server may ignore a name that it does not know, so only its API's first is a safe guess.
        names = [name for name in _OUTPUT_CAPS if rejection.says(rf"\b{name}\b")]
        on_responses = rejection.encoder.target.api == "openai-responses"
        if len(path) == 1:
            names.append("max_output_tokens" if on_responses else "max_tokens")
        yield from (FieldEdit(path, "rename", name) for name in names if name != path[-1])


def _effort(rejection: _Rejection, path: FieldPath, sent: str) -> FieldEdit:
    """The nearest effort that the error lists, or else the next one towards the middle."""
    effort = sent.lower()
    tokens = r"(?<![a-z])(?<!too )(none|minimal|low|medium|x?high|max|default(?=['\"`]))(?![a-z_])"
    mentioned = set(re.findall(tokens, rejection.text.lower()))
    edits = [edit for edit in rejection.tried if isinstance(edit, FieldEdit) and edit.path == path]
    offered = mentioned - {effort, *(str(edit.refused).lower() for edit in edits)}
    inwards = {"none": "low", "minimal": "low", "max": "xhigh", "xhigh": "high"}
    other = nearest_effort(effort, offered) or (effort in mentioned and inwards.get(effort))
    if other:
        return FieldEdit(path, "set", other.upper() if sent.isupper() else other, refused=sent)
    return FieldEdit(path, "drop", refused=sent if effort in mentioned else None)


def _other_setting(rejection: _Rejection, path: FieldPath, value: Any) -> Iterator[Adjustment]:
    if path[-1] in ("type", "budget_tokens") and len(path) > 1:
        # The object means nothing without these, so it is replaced or dropped whole.
        parent, whole = path[:-1], value_at(rejection.body, path[:-1])
        suggested = re.findall(r"type\W{1,4}(\w+)['\"`]|expected tags: '(\w+)", rejection.text)
        for kind in map("".join, suggested):
            if kind == "adaptive" and rejection.encoder.settings.reasoning_effort:
                yield Workaround("adaptive_thinking")  # which carries the effort over
            if kind != whole.get("type"):
                yield FieldEdit(parent, "set", {"type": kind}, refused=whole)
        if _can_drop(rejection, parent):
            yield FieldEdit(parent, "drop", refused=whole)
        return
    out_of_range = type(value) in (int, float) and rejection.says(_ABOUT_RANGE)
    if out_of_range:
        least, most = _bounds(rejection.text)
        if least is not None:
            yield FieldEdit(path, "at_least", least)
        if most is not None:
            yield FieldEdit(path, "at_most", most)
    # Where only this value is at fault, a later call with another must keep its own.
    quoted = isinstance(value, str) and rejection.says(rf"\b{re.escape(value)}\b")
    only_this = out_of_range or quoted or isinstance(value, Mapping) or rejection.says(_ABOUT_VALUE)
    yield FieldEdit(path, "drop", refused=value if only_this else None)


def _bounds(text: str) -> tuple[float | None, float | None]:
    """The least and the greatest value that a message allows, where it says."""
    between = (
        rf"(?:between|from|range\D{{0,12}}?|\[) ?{_NUMBER}(?: \(inclusive\))? ?(?:,|and|to|\.\.) ?"
    )
    if span := re.search(between + _NUMBER, text.replace("..", " to "), re.I):
        return _to_number(span[1]), _to_number(span[2])
    least, most = (
        re.search(rf"(?:{words}) `?{_NUMBER}", text, re.I)
        for words in (
            r">=|at least|greater than or equal to|minimum(?: value)?(?: is| of)?",
            r"<=|at most|less than or equal to|maximum(?: value)?(?: is| of)?",
        )
    )
    return _to_number(least[1]) if least else None, _to_number(most[1]) if most else None


def _to_number(text: str) -> float:
    return float(text) if "." in text else int(text.replace(",", ""))


def _can_drop(rejection: _Rejection, path: FieldPath) -> bool:
    needed = "|".join((_UNTOUCHABLE, _ANY_CAP, "stream", "generationConfig"))
    return not _holds(path[-1:], value_at(rejection.body, path), needed)


def _holds(path: FieldPath, value: Any, names: str) -> bool:
    """Whether a name on the path, or of any field inside the value, is one of `names`."""
    inside = value.items() if isinstance(value, Mapping) else ()
    return any(re.fullmatch(names, name, re.I) for name in path) or any(
        _holds((name,), inner, names) for name, inner in inside
    )
