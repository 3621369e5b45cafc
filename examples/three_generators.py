"""A design agent that works on one upload with three image generators, over ten turns.

    python examples/three_generators.py anthropic:MODEL [IMAGE]

It needs the chat model's key, OPENAI_API_KEY, GEMINI_API_KEY and ARK_API_KEY, and pays for about
ten images, which it saves in ./designs.
"""

import asyncio
import sys
from pathlib import Path

from multimodal_kit import Agent, Store
from multimodal_kit.adapters import GeminiImages, OpenAIImages, Seedream
from multimodal_kit.agent.image_tools import image_tools

REQUESTS = [
    "Put this logo on a coffee bag, once with each generator.",
    "Take the gemini one, and make the bag dark green.",
    "Warmer light, with openai.",
    "Draw a wide cafe counter with seedream, with nothing on it.",
    "Stand the warm bag on that counter.",
    "The logo has drifted. Restore it from my upload.",
    "Which versions have we made so far?",
    "Go back to the first seedream bag, and make it a tall poster.",
    "Add the words 'Fresh daily' with openai.",
    "Show me the final poster and the final counter.",
]


async def design(model, generators, upload, folder):
    agent = Agent(
        model,
        tools=image_tools(generators),
        instructions="You are a designer. Edit images by key. Show one as ![](asset:KEY).",
    )
    async with agent, Store() as store:
        session = store.session("coffee", user="designer")
        for turn, request in enumerate(REQUESTS):
            reply = await agent.run([request, upload] if turn == 0 else request, session=session)
            cost = "unknown" if reply.usage.cost is None else f"${reply.usage.cost:.3f}"
            print(f"> {request}\n{reply.text} (cost: {cost})")
            for asset in reply.assets:
                print(f"  {asset.key} by {asset.metadata['generator']} from {list(asset.parents)}")
                name = f"{asset.key}.{asset.mime_type.removeprefix('image/')}"
                (folder / name).write_bytes(await asset.read())


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    generators = {
        "openai": OpenAIImages("gpt-image-2.6-flare"),
        "gemini": GeminiImages("gemini-3.1-flash-image"),
        "seedream": Seedream("doubao-seedream-4-5-251128"),
    }
    upload = Path(sys.argv[2]) if len(sys.argv) > 2 else Path(__file__).parent / "media/logo.png"
    Path("designs").mkdir(exist_ok=True)
    asyncio.run(design(sys.argv[1], generators, upload, Path("designs")))
