"""Chat Completions messages, as a client writes them."""

import json
from base64 import b64encode


def data_url(data, mime_type="image/png"):
    return f"data:{mime_type};base64,{b64encode(data).decode()}"


def user(text, *pictures):
    parts = [{"type": "image_url", "image_url": {"url": data_url(data)}} for data in pictures]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts] if parts else text}


def answer(text, *call_ids, tool="look"):
    function = {"name": tool, "arguments": json.dumps({"n": 1})}
    calls = [{"id": id, "type": "function", "function": function} for id in call_ids]
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


async def said(session):
    return [message.text for message in await session.messages()]
