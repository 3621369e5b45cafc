import pytest

from multimodal_kit import Agent, ModelSettings, ProviderError
from multimodal_kit.testing import ScriptedModel
from tests.local.models import MEDIA, ocr, text_model  # noqa: F401


@pytest.mark.model
async def test_with_the_vision_model_down_a_receipt_is_answered_through_ocr(text_model, ocr):  # noqa: F811
    vision = ScriptedModel(ProviderError("Service unavailable", status=503), id="hosted:vision")
    await text_model.start()
    agent = Agent(
        [vision, text_model], ocr=ocr, settings=ModelSettings(temperature=0, max_output_tokens=40)
    )
    reply = await agent.run("What is the total?", MEDIA / "receipt.jpg")
    assert "36.72" in reply.text
    assert (reply.model, [d.kind for d in reply.degradations]) == (
        text_model.id,
        ["fallback", "text"],
    )
    spans = (await reply.session.store.traces.get(reply.trace_id)).spans
    assert [span.name for span in spans[2:]] == ["hosted:vision", "fallback", ocr.id, text_model.id]
    assert spans[-1].attributes["media"][0]["form"] == "text"
