import pytest

from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import GenerateRequest, Message, ModelSettings, ToolCallPart, ToolSpec

pytestmark = pytest.mark.model
TEXT, IMAGE = {"type": "string"}, {"type": "string", "description": "image key"}


def tool(name, description, **fields):
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return ToolSpec(name, description, schema)


WEATHER = tool("get_weather", "Get the weather in a city.", city=TEXT)
TINT = tool("recolor", "Tint an image.", image=IMAGE, color=TEXT)
BLUR = tool("blur", "Blur an image.", image=IMAGE)
LABELS = '[image user_upload_001 8x8, file "cat.png"]', "[audio user_upload_002 3s]"


async def ask(model, *messages, choice=None):
    settings = ModelSettings(tool_choice=choice, max_output_tokens=40)
    return await model.generate(
        GenerateRequest(messages, tools=[TINT, WEATHER, BLUR], settings=settings)
    )


def calls(response):
    return [(call.name, call.arguments) for call in response.message.tool_calls]


def weather_round(city, number):
    call = ToolCallPart(id=f"call_{number}", name="get_weather", arguments={"city": city})
    return [Message.assistant(call), Message.tool(call, "Sunny.")]


async def test_a_tool_is_called_once_and_its_result_is_used(default_model):
    question = Message.user("How warm is it in Oslo?")
    first = await ask(default_model, question)
    assert calls(first) == [("get_weather", {"city": "Oslo"})]
    assert first.finish_reason == "tool_calls"
    assert first.usage.input_tokens > 0
    result = Message.tool(first.message.tool_calls[0], "17 degrees")
    second = await ask(default_model, question, first.message, result)
    assert not calls(second)
    assert "17" in second.message.text


async def test_steps_pass_the_newest_key_along(default_model):
    messages = [Message.user("Make it green, then blur it", *LABELS)]
    first = await ask(default_model, *messages)
    assert calls(first) == [("recolor", {"image": "user_upload_001", "color": "green"})]
    made = "[image gen_v1_recolor 8x8, from user_upload_001]"
    messages += [first.message, Message.tool(first.message.tool_calls[0], made)]
    assert calls(await ask(default_model, *messages)) == [("blur", {"image": "gen_v1_recolor"})]


async def test_each_file_is_found_by_its_name(default_model):
    keys = {"market.jpg": "user_upload_002", "tower.jpg": "gen_v2_crop", "beach.jpg": "gen_v3_crop"}
    labels = [f'[image {key} 8x8, file "{name}"]' for name, key in keys.items()]
    for name, key in keys.items():
        response = await ask(default_model, Message.user(*labels, f"Blur {name}"), choice="blur")
        assert calls(response) == [("blur", {"image": key})]


async def test_a_key_cannot_be_made_up(text_model):
    response = await ask(text_model, Message.user("Blur user_upload_002 or photo_9", *LABELS))
    assert calls(response) == [("blur", {"image": "user_upload_001"})]


@pytest.mark.parametrize(
    "content", [("Hello!",), ("Blur my photo",), ("What is in this picture?", *LABELS)]
)
async def test_no_call_is_made_where_none_can_help(text_model, content):
    response = await ask(text_model, Message.user(*content))
    assert response.message.text
    assert not calls(response)


async def test_a_failed_call_ends_the_plan(text_model):
    call = ToolCallPart(id="1", name="recolor")
    failure = Message.tool(call, "Denied.", is_error=True)
    words = Message.user("Tint it red, then blur it", *LABELS)
    assert not calls(await ask(text_model, words, Message.assistant(call), failure))


async def test_tool_choice_is_obeyed(text_model):
    hello, weather = Message.user("Hello!", *LABELS), Message.user("Weather in Oslo?")
    assert calls(await ask(text_model, hello, choice="required"))
    assert calls(await ask(text_model, weather, *weather_round("Oslo", 1), choice="required"))
    assert calls(await ask(text_model, hello, choice="blur"))[0][0] == "blur"
    assert not calls(await ask(text_model, weather, choice="none"))
    with pytest.raises(ConfigurationError, match="recolor, get_weather, blur"):
        await ask(text_model, hello, choice="sharpen")


async def test_a_larger_models_own_choice_is_held_to_the_tools_on_offer(text_model, monkeypatch):
    monkeypatch.setattr("multimodal_kit.adapters.local.model._TINY", 0)
    response = await ask(text_model, Message.user("Fly me to Oslo", *LABELS), choice="required")
    [(name, arguments)] = calls(response)
    chosen = {tool.name: tool for tool in (TINT, WEATHER, BLUR)}[name]
    assert list(arguments) == chosen.parameters["required"]


async def test_a_template_that_takes_tools_is_used(tool_template_model):
    history = []
    for number, city in enumerate(["Rome", "Lima"]):
        history += [Message.user(f"Weather in {city}?"), *weather_round(city, number)]
    question = Message.user("Weather in Oslo?")
    response = await ask(tool_template_model, *history, question, choice="get_weather")
    assert calls(response)[0] == ("get_weather", {"city": "Oslo"})
    assert not response.message.tool_calls[0].id.startswith("call_")  # the server's own id

    stuck = [message for number in range(3) for message in weather_round("Oslo", number)]
    assert not calls(await ask(tool_template_model, question, *stuck))


async def test_a_tiny_model_reports_a_result_and_not_what_it_was_shown_before(default_model):
    read = '<content of="user_upload_001" via="ocr">\nFERNHILL GROCERY\nEggs 4.79\n</content>'
    call = ToolCallPart(id="1", name="claim", arguments={"receipt": "user_upload_001"})
    earlier = Message.user("What is the shop?", LABELS[0], read), Message.assistant("Fernhill.")
    question = Message.user("Submit an expense claim for cat.png", LABELS[0], read)
    result = Message.tool(call, "Claim 5821 was submitted.")
    response = await ask(default_model, *earlier, question, Message.assistant(call), result)
    assert "5821" in response.message.text
    assert "fernhill" not in response.message.text.lower()
