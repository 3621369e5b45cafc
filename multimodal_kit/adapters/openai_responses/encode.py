"""Requests to the Responses API."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from multimodal_kit.adapters.catalog import OPENAI_MODELS, is_model
from multimodal_kit.adapters.chat.encoder import Json, arguments_text, present
from multimodal_kit.adapters.chat.history import Rules, Turn, arrange, call_id, result_text
from multimodal_kit.adapters.chat.openai import NEVER_REASONS, OpenAIEncoder
from multimodal_kit.adapters.chat.schemas import schema_note
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import AnyMediaPart, TextPart, ToolResultPart
from multimodal_kit.net import Base64, Call


class ResponsesEncoder(OpenAIEncoder):
    def encode(self, *, stream: bool) -> Call:
        settings, model = self.settings, self.target.model
        if settings.stop:
            raise ConfigurationError(
                "The Responses API has no stop sequences. Leave out ModelSettings.stop, or use "
                "OpenAIChat."
            )
        native = is_model(OPENAI_MODELS, model)  # other servers take only text in a result
        rules = Rules(
            self.target.maker, self.target.preset.late_system, in_result=lambda part: native
        )
        if self.schema is not None and not native:  # some take `text.format` and ignore it
            self.note = schema_note(self.schema)
        system, turns = arrange(self.request, rules, self.note)
        effort, reasons = self.effort(), not is_model(NEVER_REASONS, model)
        summary = None if effort == "none" else "auto"
        schema = None if self.schema is None else self.named_schema(self.schema)
        body = present(
            model=model,
            instructions=system or None,
            input=[item for turn in turns for item in self._items(turn)],
            **self._tools(),
            temperature=self.temperature(),
            max_output_tokens=settings.max_output_tokens,
            reasoning=present(effort=effort, summary=summary) if effort else None,
            text=schema and {"format": {"type": "json_schema", **schema}},
            store=False,
            include=["reasoning.encrypted_content"] if reasons else None,
            stream=stream or None,
        )
        return Call("responses", json=body)

    def _tools(self) -> Json:
        # Unless told otherwise, the API makes every optional argument required.
        tools = [{"type": "function", **each, "strict": False} for each in self.functions()]
        choice: Any = self.settings.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        return {"tools": tools, "tool_choice": choice} if tools else {}

    def _items(self, turn: Turn) -> list[Json]:
        role, parts = turn
        if role == "tool":
            return [self._output(result) for result in parts]
        if role == "assistant":
            return list(self._answer(parts))
        if len(parts) == 1 and parts[0].type == "text":
            return [{"role": role, "content": parts[0].text}]
        return [{"role": role, "content": [self._part(part) for part in parts]}]

    def _answer(self, parts: list[Any]) -> Iterator[Json]:
        """Items keep their ids only beside their reasoning: the API wants all or none."""
        reasoned = any(part.type == "reasoning" for part in parts)
        for (kind, echo), group in groupby(parts, lambda part: (part.type, self.own(part))):
            item_id = echo.get("id") if reasoned else None
            if kind == "reasoning":
                yield {"type": "reasoning", **echo}
            elif kind == "text":
                yield _message("".join([part.text for part in group]), item_id, echo.get("phase"))
            else:
                for call in group:
                    yield present(
                        type="function_call",
                        id=item_id,
                        call_id=call_id(call.id),
                        name=call.name,
                        arguments=arguments_text(call),
                    )

    def _output(self, result: ToolResultPart) -> Json:
        output: str | list[Json] = result_text(result)
        if any(part.type != "text" for part in result.content):
            failed = [TextPart(text="Error:")] if result.is_error else []
            output = [self._part(part) for part in (*failed, *result.content)]
        return {
            "type": "function_call_output",
            "call_id": call_id(result.call_id),
            "output": output,
        }

    def _part(self, part: TextPart | AnyMediaPart) -> Json:
        if part.type == "text":
            return {"type": "input_text", "text": part.text}
        media, file = self.attachment(part), self.files.get(part.key)
        url = Base64(media.data, media.mime_type)
        if media.mime_type.startswith("image/"):
            source: Json = {"file_id": file.id} if file else {"image_url": url}
            return {"type": "input_image", "detail": self.detail(), **source}
        if media.mime_type != "application/pdf":
            raise self.unsupported(part)
        source = {"file_id": file.id} if file else {"filename": "document.pdf", "file_data": url}
        return {"type": "input_file", **source}


def _message(text: str, item_id: str | None, phase: str | None) -> Json:
    message = present(type="message", role="assistant", content=text, phase=phase)
    if item_id:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message |= {"id": item_id, "status": "completed", "content": content}
    return message
