import asyncio
import io
import runpy
from decimal import Decimal
from pathlib import Path

import httpx
import pillow_heif
import pytest
from PIL import Image, ImageChops

from multimodal_kit import Agent, Usage
from multimodal_kit.adapters import Price
from multimodal_kit.agent.image_tools import image_tools
from multimodal_kit.messages import Attachment, Generated
from multimodal_kit.testing import ScriptedModel, call
from tests.images.services import Ark, Gemini, OpenAI, phone_photo, saved
from tests.pictures import last_result, opened, picture

EXAMPLES = Path(__file__).parents[2] / "examples"
FIRST, SECOND = "user_upload_001", "user_upload_002"
CLEAR = (0, 0, 0, 0)


async def run(generators, *steps, media=(), **settings):
    model = ScriptedModel(*steps, "Done.")
    reply = await Agent(model, tools=image_tools(generators), **settings).run("Go", *media)
    return reply, last_result(model.requests[-1])


def drawn(mode, ground, mark, size=(80, 60)):
    """Marks the middle half of each side."""
    mask = Image.new(mode, size, ground)
    mask.paste(mark, (size[0] // 4, size[1] // 4, size[0] * 3 // 4, size[1] * 3 // 4))
    return mask


async def edited_with(mask, **arguments):
    service = OpenAI()
    edit = call("edit_image", image=FIRST, prompt="x", mask=SECOND, **arguments)
    _, result = await run(service.generator, edit, media=[picture(size=(80, 60)), mask])
    return service, result


MASKS = {
    "white on black": saved(drawn("L", 0, 255)),
    "one bit": saved(drawn("1", 0, 1)),
    "a JPEG": saved(drawn("RGB", "black", "white"), "JPEG", quality=60),
    "opaque RGBA": saved(drawn("RGBA", "black", "white")),
    "red on black": saved(drawn("RGB", "black", "red")),
    "labels of 0 and 1": saved(drawn("L", 0, 1)),
    "smaller": saved(drawn("L", 0, 255, (40, 28))),
    "square": saved(drawn("L", 0, 255, (256, 256))),
    "a hole in black": saved(drawn("RGBA", "black", CLEAR)),
    "a hole in white": saved(drawn("LA", (255, 255), (0, 0))),
    "a palette's hole": saved(drawn("P", 1, 0), transparency=0),
    "a faint brush": saved(drawn("RGBA", CLEAR, (255, 0, 80, 100))),
}


@pytest.mark.parametrize("name", MASKS)
async def test_masks_as_they_are_really_made_mark_the_same_area(name):
    service, result = await edited_with(MASKS[name])
    assert not result.is_error, result
    assert (service.mask.size, service.mask.format) == ((80, 60), "PNG")
    assert ImageChops.invert(service.mask.getchannel("A")).getbbox() == (20, 15, 60, 45)


async def test_a_cut_out_of_the_picture_keeps_what_was_cut_out():
    cut = Image.linear_gradient("L").resize((80, 60)).convert("RGB")
    cut.putalpha(drawn("L", 0, 255))
    service, _ = await edited_with(saved(cut))
    assert service.mask.getchannel("A").getbbox() == (20, 15, 60, 45)


@pytest.mark.parametrize(
    ("mask", "marks"),
    [(drawn("RGBA", CLEAR, "white"), "painted"), (drawn("L", 255, 0), "black")],
)
async def test_the_model_can_say_how_a_mask_is_marked(mask, marks):
    service, _ = await edited_with(saved(mask), mask_marks=marks)
    assert ImageChops.invert(service.mask.getchannel("A")).getbbox() == (20, 15, 60, 45)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (drawn("RGBA", CLEAR, "white"), "Give mask_marks"),
        (drawn("L", 0, 0), "marks nothing"),
        (drawn("L", 0, 255, (60, 80)), "one is wide and the other tall"),
        (Image.linear_gradient("L"), "ordinary picture"),
    ],
)
async def test_a_doubtful_mask_is_explained_and_costs_nothing(mask, words):
    service, result = await edited_with(saved(mask))
    assert words in str(result)
    assert not service.requests


async def test_a_result_is_a_key_with_parents_and_its_cost_is_the_turns():
    first, second = Gemini(), Ark(price=Price(image="0.04"))
    edit = call("edit_image", image=FIRST, references=[SECOND], prompt="Merge", generator="ark")
    generators = {"gemini": first.generator, "ark": second.generator}
    reply, _ = await run(generators, edit, media=[picture(), picture("blue")])
    (asset,) = reply.assets
    assert (asset.key, asset.parents) == ("gen_v1_edit_image", (FIRST, SECOND))
    assert await asset.read() == second.made[0]
    assert (reply.usage.cost, reply.usage.output_images) == (Decimal("0.04"), 1)
    assert not first.requests


def test_the_model_is_offered_a_choice_only_among_several():
    one, two = OpenAI().generator, Ark().generator
    assert "generator" not in image_tools(one)[0].spec.parameters["properties"]
    for offered in image_tools({"a": one, "b": two}):
        assert offered.spec.parameters["properties"]["generator"]["enum"] == ["a", "b"]


async def test_a_turn_has_a_cap_on_generations():
    service = Ark()
    calls = [call("generate_image", prompt=str(n)) for n in range(3)]
    reply, _ = await run(service.generator, calls, max_generations=2)
    assert len(reply.assets) == len(service.requests) == 2


async def test_the_model_cannot_repeat_a_call_that_timed_out():
    service = Ark(httpx.ReadTimeout("late"), price=Price(image=1))
    again = [call("generate_image", prompt="x") for _ in range(2)]
    reply, result = await run(service.generator, *again)
    assert "not called again" in str(result)
    assert (len(service.requests), reply.usage.cost, reply.usage.estimated_calls) == (1, 1, 1)


class Own:
    id = "own:generator"

    async def generate_image(self, prompt, *, images=(), mask=None, aspect_ratio=None):
        self.images, self.mask = images, mask
        if prompt == "wait":
            await asyncio.Event().wait()
        return Generated([Attachment(picture(), "image/png")], Usage.zero())


async def test_a_generation_that_is_cancelled_has_an_unknown_cost():
    reply, _ = await run(Own(), call("generate_image", prompt="wait"), tool_timeout=0.01)
    assert (reply.usage.cost, reply.usage.estimated_calls) == (None, 1)


async def test_the_applications_own_generator_gets_clean_inputs_too():
    own, edit = Own(), call("edit_image", image=FIRST, mask=SECOND, prompt="x")
    await run(own, edit, media=[phone_photo(), saved(drawn("L", 0, 255, (30, 40)))])
    assert opened(own.images[0]).size == opened(own.mask).size == (300, 400)
    assert not opened(own.images[0]).getexif()


async def test_the_example_uses_three_generators_over_ten_turns(tmp_path, capsys):
    def edit(image, generator, **more):
        return call("edit_image", image=image, prompt="As asked", generator=generator, **more)

    services = {"openai": OpenAI(), "gemini": Gemini(), "seedream": Ark()}
    turns = [
        [edit(FIRST, name) for name in services],
        edit("gen_v2_edit_image", "gemini"),
        edit("gen_v4_edit_image", "openai"),
        call("generate_image", prompt="A counter", aspect_ratio="16:9", generator="seedream"),
        edit("gen_v6_generate_image", "gemini", references=["gen_v5_edit_image"]),
        edit("gen_v7_edit_image", "gemini", references=[FIRST]),
        None,
        edit("gen_v3_edit_image", "seedream", aspect_ratio="2:3"),
        edit("gen_v9_edit_image", "openai"),
        None,
    ]
    model = ScriptedModel(*(step for turn in turns for step in (turn, "Here.") if step))
    design = runpy.run_path(EXAMPLES / "three_generators.py")["design"]
    generators = {name: service.generator for name, service in services.items()}
    await design(model, generators, EXAMPLES / "media/logo.png", tmp_path)
    made = {data for service in services.values() for data in service.made}
    assert len(made) == 10
    assert {path.read_bytes() for path in tmp_path.iterdir()} == made
    assert capsys.readouterr().out.count("> ") == 10
    assert FIRST in model.requests[-1].media
    assert len(model.requests[-1].media) < 11


@pytest.mark.parametrize("format", ["HEIF", "GIF", "TIFF", "WEBP", "SVG"])
async def test_any_image_that_can_be_stored_can_be_edited(format):
    pillow_heif.from_pillow(Image.new("RGB", (64, 48))).save(heic := io.BytesIO())
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="64" height="48"/>'
    service, edit = OpenAI(), call("edit_image", image=FIRST, prompt="x")
    file = {"SVG": svg, "HEIF": heic.getvalue()}.get(format) or picture(format=format)
    await run(service.generator, edit, media=[file])
    (sent,) = service.images
    assert sent.format == ("JPEG" if format == "HEIF" else "PNG")
    assert sent.width * 3 == sent.height * 4


async def test_a_box_is_a_mask():
    service = OpenAI()
    edit = call("edit_image", image=FIRST, prompt="x", mask=[20, 15, 60, 45])
    await run(service.generator, edit, media=[picture(size=(80, 60))])
    assert ImageChops.invert(service.mask.getchannel("A")).getbbox() == (20, 15, 60, 45)
