"""Stand-ins for the four APIs. Each checks a request with its vendor's types and rules."""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import count

import httpx
from pydantic import TypeAdapter

from multimodal_kit import adapters

KEY = "test-key-0123456789"
_numbers = count()


@cache
def _validator(kind):
    return TypeAdapter(kind)


def _listed(value):
    if isinstance(value, dict):
        return {name: _listed(inner) for name, inner in value.items()}
    return [_listed(inner) for inner in value] if isinstance(value, list | Iterator) else value


def check_type(kind, body):
    """The vendors' TypedDicts check iterables lazily and drop unknown keys, so compare."""
    assert _listed(_validator(kind).validate_python(body)) == body


def client(handler):
    return httpx.AsyncClient(transport=httpx.MockTransport(handler))


def sse(*events):
    lines = (e if isinstance(e, str) else json.dumps(e) for e in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


class Fake:
    """Thinks, then calls `calls` if there are any or a tool is required, else answers in words."""

    def __init__(self, model=None, **options):
        self.bodies, self.requests, self.calls = [], [], []
        self.files, self.uploads = {}, 0
        options = {"api_key": KEY, "http_client": client(self.handle), "max_retries": 0, **options}
        self.adapter = getattr(adapters, self.kind)(model or self.model, **options)

    @property
    def body(self):
        return self.bodies[-1]

    @property
    def signature(self):
        return f"{self.kind}Signed".ljust(24, "A")  # Gemini's must be base64

    def handle(self, request):
        self.requests.append(request)
        if "/files" in request.url.path:
            return self.file_api(request)
        text = request.content.decode()
        body = json.loads(text)
        self.bodies.append(body)
        for name in re.findall(r"stored\d+x", text):
            if name not in self.files:
                return httpx.Response(404, json={"error": {"message": f"No such file: {name}"}})
        assert "not yours" not in text
        assert set(re.findall(r"(?:OpenAI[a-zA-Z]+?|Anthropic|Gemini)SignedA+", text)) <= {
            self.signature
        }
        self.check(body)
        calls, self.calls = self.calls, []
        if re.search(r'"tool_choice":("required"|{"type":"any")|"mode":"ANY"|Call .* now', text):
            calls = [("weather", {"city": "Oslo"})]
        calls = [(f"call_{next(_numbers)}", *call) for call in calls]
        words = (
            '{"city": "Lima"}'
            if re.search("json_schema|responseJsonSchema", text)
            else "Hello there."
        )
        if "JSON Schema:" in text:
            words = '```json\n{"city": "Lima"}\n```'
        cut = bool(re.search(r'okens":16\b', text))
        if body.get("stream") or "alt=sse" in str(request.url):
            return httpx.Response(200, content=sse(*self.events(words, calls, cut)))
        return httpx.Response(200, json=self.answer(words, calls, cut))

    def file_api(self, request):
        if request.method == "DELETE":
            known = self.files.pop(request.url.path.rpartition("/")[2], None)
            return httpx.Response(200 if known else 404, json={})
        assert request.headers["content-type"].startswith("multipart/form-data")
        assert b'name="expires_' in request.content
        return httpx.Response(200, json={"id": self.store(request.content)})

    def store(self, content):
        self.uploads += 1
        name = f"stored{next(_numbers)}x"
        self.files[name] = content
        return name


class Chat(Fake):
    kind, model = "OpenAIChat", "gpt-5.4-mini"

    def check(self, body):
        from openai.types.chat import completion_create_params as types

        messages = [dict(message) for message in body["messages"]]
        for message in messages if self.adapter.preset.name != "openai" else ():
            message.pop("reasoning_content", None)
        streamed = "Streaming" if body.get("stream") else "NonStreaming"
        kind = getattr(types, f"CompletionCreateParams{streamed}")
        check_type(kind, {**body, "messages": messages})
        waiting = []
        for message in messages:
            if message["role"] == "tool":
                assert message["tool_call_id"] == waiting.pop(0)
                continue
            assert not waiting
            assert message["content"] or message.get("tool_calls") or message.get("audio")
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            for call in message.get("tool_calls", ()):
                assert len(call["id"]) <= 40
                json.loads(call["function"]["arguments"])
        assert not waiting

    def answer(self, words, calls, cut):
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
            for id, n, a in calls
        ]
        message = {"content": None if calls else words, "tool_calls": tool_calls or None}
        return {
            "id": "answer_1",
            "choices": [{"message": message, "finish_reason": "length" if cut else "stop"}],
            "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
        }

    def events(self, words, calls, cut):
        whole = self.answer(words, calls, cut)
        (choice,) = whole["choices"]
        for letter in choice["message"]["content"] or "":
            yield {"choices": [{"delta": {"content": letter}}]}
        for index, call in enumerate(choice["message"]["tool_calls"] or ()):
            arguments = call["function"].pop("arguments")
            for piece in (call, *({"function": {"arguments": letter}} for letter in arguments)):
                yield {"choices": [{"delta": {"tool_calls": [{"index": index, **piece}]}}]}
        yield {"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]}
        yield {"id": "answer_1", "choices": [], "usage": whole["usage"]}
        yield "[DONE]"


class Responses(Fake):
    kind, model = "OpenAIResponses", "gpt-5.4-mini"

    def check(self, body):
        from openai.types.responses import response_create_params as types

        streamed = "Streaming" if body.get("stream") else "NonStreaming"
        check_type(getattr(types, f"ResponseCreateParams{streamed}"), body)
        assert body["store"] is False
        items = body["input"]
        for item, follower in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning":
                assert item["encrypted_content"] == self.signature or item["id"].startswith("rs_")
                assert follower["id"]
        calls, outputs = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        assert calls == outputs
        assert all(len(call) <= 64 for call in calls)

    def answer(self, words, calls, cut):
        summary = [{"type": "summary_text", "text": "Hmm."}]
        output = [{"type": "reasoning", "summary": summary, "encrypted_content": self.signature}]
        output += [
            {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(args)}
            for id, name, args in calls
        ] or [{"type": "message", "content": [{"type": "output_text", "text": words}]}]
        return {
            "id": "answer_1",
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [{"id": f"item_{next(_numbers)}", **item} for item in output],
            "usage": {"input_tokens": 1000, "output_tokens": 100},
        }

    def events(self, words, calls, cut):
        whole = self.answer(words, calls, cut)
        for letter in "" if calls else words:
            yield {"type": "response.output_text.delta", "delta": letter}
        for item in whole["output"]:
            yield {"type": "response.output_item.done", "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}


def _checked(block):
    """Check a block that holds a list by its own type. In a union, pydantic picks a wrong one."""
    from anthropic import types

    if block["type"] == "web_search_tool_result":
        for result in block["content"]:
            check_type(types.WebSearchResultBlockParam, result)
        return block.keys() <= types.WebSearchToolResultBlockParam.__annotations__.keys()
    if block["type"] == "text" and "citations" in block:
        check_type(types.TextBlockParam, block)
        return True
    return False


class Messages(Fake):
    kind, model = "Anthropic", "claude-sonnet-5-5"

    def check(self, body):
        from anthropic.types import message_create_params as plain
        from anthropic.types.beta import message_create_params as beta

        bound = "block_binding" in body.get("thinking", {})
        assert bound == ("binding" in self.requests[-1].headers.get("anthropic-beta", ""))
        streamed = "Streaming" if body.get("stream") else "NonStreaming"
        typed = {name: value for name, value in body.items() if name != "temperature"}
        if "tools" in body:  # any dict is allowed, but pydantic picks a narrower type and cuts it
            own = [tool for tool in body["tools"] if "type" not in tool]
            assert all(tool["input_schema"]["type"] == "object" for tool in own)
            typed["tools"] = [
                {**t, "input_schema": {"type": "object"}} if t in own else t for t in body["tools"]
            ]
        typed["messages"] = [
            {**message, "content": [block for block in message["content"] if not _checked(block)]}
            for message in body["messages"]
        ]
        check_type(getattr(beta if bound else plain, f"MessageCreateParams{streamed}"), typed)
        assert json.dumps(body).count('"cache_control"') <= 4
        roles = [message["role"] for message in body["messages"]]
        is_paused = body["messages"][-1]["content"][-1]["type"].startswith(("server_", "web_"))
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"] * (not is_paused)
        waiting = []
        for message in body["messages"]:
            blocks = message["content"]
            assert [block["tool_use_id"] for block in blocks[: len(waiting)]] == waiting
            assert all(block["type"] != "tool_result" for block in blocks[len(waiting) :])
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            assert all(re.fullmatch(r"[\w-]+", id) for id in waiting)
            for block in blocks:
                assert block.get("text", "text").strip()
                assert "source" not in block or message["role"] == "user"
                if block["type"] == "thinking" and len(block["signature"]) < 99:  # not a real one
                    assert (block["thinking"], block["signature"]) == ("Hmm.", self.signature)

    def answer(self, words, calls, cut):
        content = [{"type": "thinking", "thinking": "Hmm.", "signature": self.signature}]
        content += [
            {"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls
        ] or [{"type": "text", "text": words}]
        usage = {"input_tokens": 1000, "output_tokens": 100}
        return {
            "id": "answer_1",
            "content": content,
            "stop_reason": "max_tokens" if cut else "end_turn",
            "usage": usage,
        }

    def events(self, words, calls, cut):
        whole = self.answer(words, calls, cut)
        yield {
            "type": "message_start",
            "message": {"id": whole.pop("id"), "usage": {**whole["usage"], "output_tokens": 1}},
        }
        for index, block in enumerate(whole.pop("content")):
            rest = {n: block.pop(n) for n in ("text", "thinking", "signature") if n in block}
            if "input" in block:
                rest["partial_json"], block["input"] = json.dumps(block["input"]), {}
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for name, text in rest.items():
                for letter in text:
                    yield {"type": "content_block_delta", "index": index, "delta": {name: letter}}
        yield {"type": "message_delta", "usage": whole.pop("usage"), "delta": whole}
        yield {"type": "message_stop"}


class Google(Fake):
    kind, model = "Gemini", "gemini-3.5-flash"

    def check(self, body):
        from google.genai import types

        kinds = {
            "contents": list[types.Content],
            "systemInstruction": types.Content,
            "generationConfig": types.GenerateContentConfig,
            "tools": list[types.Tool],
            "toolConfig": types.ToolConfig,
            "store": bool,
            "continuationToken": str,
        }
        for name, value in body.items():
            _validator(kinds[name]).validate_json(json.dumps(value))
        contents = body["contents"]
        assert contents[0]["role"] == contents[-1]["role"] == "user"
        waiting = []
        for content in contents:
            parts = content["parts"]
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            assert [(result["id"], result["name"]) for result in results] == waiting
            assert parts
            assert len(results) in (0, len(parts))
            calls = [part for part in parts if "functionCall" in part]
            waiting = [(c["functionCall"]["id"], c["functionCall"]["name"]) for c in calls]
            if calls and "gemini-3" in self.adapter.model:
                assert calls[0]["thoughtSignature"]

    def answer(self, words, calls, cut):
        parts = [{"functionCall": {"name": name, "args": args}} for _, name, args in calls]
        parts = parts or [{"text": words[:4]}, {"text": words[4:]}, {"text": ""}]
        parts[0 if calls else -1]["thoughtSignature"] = self.signature
        content = {"parts": [{"text": "Hmm.", "thought": True}, *parts]}
        return {
            "responseId": "answer_1",
            "candidates": [{"content": content, "finishReason": "MAX_TOKENS" if cut else "STOP"}],
            "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100},
        }

    def events(self, words, calls, cut):
        whole = self.answer(words, calls, cut)
        for part in whole["candidates"][0].pop("content")["parts"]:
            yield {"candidates": [{"content": {"parts": [part]}}]}
        yield whole

    def file_api(self, request):
        command = request.headers.get("x-goog-upload-command")
        if command == "start":
            assert request.url.path == "/upload/v1beta/files"
            return httpx.Response(200, headers={"x-goog-upload-url": f"{request.url}?upload_id=1"})
        if command == "upload, finalize":
            name = f"files/{self.store(request.content)}"
            file = {"name": name, "uri": f"https://files.test/{name}", "state": "PROCESSING"}
            return httpx.Response(200, json={"file": file})
        if request.method == "GET":
            return httpx.Response(200, json={"state": "ACTIVE"})
        return super().file_api(request)


FAKES = [Chat, Responses, Messages, Google]
