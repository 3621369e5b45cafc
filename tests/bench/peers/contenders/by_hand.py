"""The agent loop that people write around a client with no loop of its own."""

import json

from tools import add, data_url, next_edit


def schema(name, **properties):
    fields = {field: {"type": kind} for field, kind in properties.items()}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    return [{"type": "function", "function": {"name": name, "parameters": parameters}}]


TOOLS = {
    "add": schema("add", a="integer", b="integer"),
    "edit": schema("edit", image="string", instruction="string"),
}


def picture(data, mime):
    return {"type": "image_url", "image_url": {"url": data_url(data, mime)}}


class Chat:
    def __init__(self, client):
        self.client, self.messages = client, []

    async def say(self, text, photo=None):
        content = (
            [{"type": "text", "text": text}, picture(photo.read_bytes(), "image/jpeg")]
            if photo
            else text
        )
        self.messages.append({"role": "user", "content": content})
        tools = {"tools": TOOLS[self.client.model]} if self.client.model in TOOLS else {}
        while True:
            message = await self.client.complete(self.messages, tools)
            self.messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            call = message["tool_calls"][0]
            result = {"role": "tool", "tool_call_id": call["id"], "content": "attached"}
            self.messages.append(result)
            if call["function"]["name"] == "add":
                result["content"] = str(add(**json.loads(call["function"]["arguments"])))
            else:
                self.messages.append(
                    {"role": "user", "content": [picture(next_edit(), "image/png")]}
                )

    async def stream(self, text):
        self.messages.append({"role": "user", "content": text})
        words = [word async for word in self.client.words(self.messages) if word]
        self.messages.append({"role": "assistant", "content": "".join(words)})
        return "".join(words)

    async def history_bytes(self):
        return len(json.dumps(self.messages))
