"""How well a local model uses tools. Usage: python tests/bench/local_tools.py [MODEL]

The requests and the expected calls are model-labelled.
"""

import asyncio
import sys
from collections import Counter

from multimodal_kit.adapters import LocalModel
from multimodal_kit.messages import GenerateRequest, Message, ModelSettings, ToolSpec

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
IMAGE = {"type": "string", "description": "image key"}
SHORT = ModelSettings(max_output_tokens=60)


def tool(name, description, /, **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return ToolSpec(name, description, schema)


HOME = [
    tool("set_thermostat", "Set the heating's temperature.", degrees=NUMBER),
    tool("add_to_list", "Add an item to the shopping list.", item=TEXT),
    tool(
        "switch_light", "Turn a room's light on or off.", room=TEXT, state={"enum": ["on", "off"]}
    ),
    tool("stock_price", "Get the share price of a company.", company=TEXT),
]
SHOP = [
    tool("refund", "Refund a purchase.", order_id=TEXT),
    tool("search_products", "Search the catalogue for products.", query=TEXT),
    tool("track_parcel", "Find where a delivery is.", tracking_number=TEXT),
]
STUDIO = [
    tool("resize", "Scale an image to a width in pixels.", image=IMAGE, width=NUMBER),
    tool("grayscale", "Convert an image to black and white.", image=IMAGE),
    tool("caption", "Write a caption on an image.", image=IMAGE, text=TEXT),
    tool("tint", "Change the colour of an image.", image=IMAGE, color=TEXT),
]
LABELS = (
    '[image user_upload_001 800x600, file "boat.jpg"]',
    "[image gen_v1_crop 400x300, from user_upload_001]",
)
CASES = [
    (HOME, "It's cold, put the heat up to 22", "set_thermostat", {"degrees": 22}),
    (HOME, "We need to buy butter", "add_to_list", {"item": "butter"}),
    (HOME, "Kitchen lights off please", "switch_light", {"room": "kitchen", "state": "off"}),
    (HOME, "Turn on the lamp in the bedroom", "switch_light", {"room": "bedroom", "state": "on"}),
    (HOME, "What is Nokia trading at?", "stock_price", {"company": "nokia"}),
    (HOME, "Put rice on my list", "add_to_list", {"item": "rice"}),
    (HOME, "Good evening", None, {}),
    (HOME, "How many legs does a spider have?", None, {}),
    (HOME, "Who invented the light bulb?", None, {}),
    (HOME, "Write a limerick about a goat", None, {}),
    (SHOP, "I want my money back for order B-5521", "refund", {"order_id": "b-5521"}),
    (SHOP, "Do you sell rain jackets?", "search_products", {"query": "rain jacket"}),
    (SHOP, "Find me a desk lamp", "search_products", {"query": "desk lamp"}),
    (SHOP, "My package ZX90412 hasn't arrived", "track_parcel", {"tracking_number": "zx90412"}),
    (SHOP, "Track 77310 for me", "track_parcel", {"tracking_number": "77310"}),
    (SHOP, "Cheers, bye", None, {}),
    (SHOP, "Are you a robot?", None, {}),
    (SHOP, "What is the longest river in Africa?", None, {}),
    (STUDIO, "Make it 300 pixels wide", "resize", {"image": "gen_v1_crop", "width": 300}),
    (STUDIO, "Shrink user_upload_001 to 640", "resize", {"image": "user_upload_001", "width": 640}),
    (STUDIO, "I'd like it in monochrome", "grayscale", {"image": "gen_v1_crop"}),
    (STUDIO, "Make boat.jpg black and white", "grayscale", {"image": "user_upload_001"}),
    (STUDIO, 'Add the text "Bon voyage"', "caption", {"text": "bon voyage"}),
    (STUDIO, "Make it yellow", "tint", {"image": "gen_v1_crop", "color": "yellow"}),
    (STUDIO, "Tint the photo pink", "tint", {"image": "gen_v1_crop", "color": "pink"}),
    (STUDIO, "Where was this photo taken?", None, {}),
    (STUDIO, "What color is the boat?", None, {}),
    (STUDIO, "Is there a dog in the image?", None, {}),
    (STUDIO, "Lovely, thanks", None, {}),
    (STUDIO, "What do you see?", None, {}),
]


async def main(name):
    right, asked = Counter(), Counter()

    def score(what, good):
        asked[what] += 1
        right[what] += good
        return good

    async with LocalModel(name, threads=1) as model:
        for tools, words, wanted, arguments in CASES:
            message = Message.user(words, *(LABELS if tools is STUDIO else ()))
            request = GenerateRequest([message], tools=tools, settings=SHORT)
            call = next(iter((await model.generate(request)).message.tool_calls), None)
            good = score("tool chosen" if wanted else "no call", (call and call.name) == wanted)
            if good and call:
                given = {key: str(value).lower() for key, value in call.arguments.items()}
                filled = all(str(v) in given.get(k, "") for k, v in arguments.items())
                good = score("arguments", filled)
            if not good:
                print("wrong:", words, "->", call and (call.name, call.arguments))
    for what, count in asked.items():
        print(f"{what}: {right[what]} of {count}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else None))
