"""`max_cost` bounds a whole exchange."""

from decimal import Decimal

from multimodal_kit.testing import ScriptedModel
from multimodal_kit.testing.voice import ScriptedRecognizer, ScriptedSpeaker
from tests.voice.rig import talking


class DollarSpeaker(ScriptedSpeaker):
    def cost(self, usage):
        return Decimal(1)


class DollarRecognizer(ScriptedRecognizer):
    async def recognize(self, audio, *, language=None):
        async for reading in super().recognize(audio):
            usage = reading.usage.model_copy(update={"cost": Decimal(1)})
            yield reading.model_copy(update={"usage": usage})


async def test_a_free_speaker_takes_over_at_the_ceiling_and_the_next_exchange_starts_afresh():
    paid, free = DollarSpeaker(), ScriptedSpeaker()
    model = ScriptedModel("One. Two. Three. Four.", repeat=True)
    heard = DollarRecognizer("Count", repeat=True)
    async with talking(heard, model, speaker=[paid, free], max_cost=2.5) as rig:
        for _ in range(2):
            await rig.say()
            await rig.idle()
    assert (paid.spoken, free.spoken) == (["One.", "Two."] * 2, ["Three.", "Four."] * 2)
    assert "max_cost=2.5" in rig.of("degraded")[0].degradation.reason
    assert (await rig.session.usage()).cost == 6


async def test_recognition_past_the_ceiling_stops_the_turn():
    async with talking(DollarRecognizer("Hi"), ScriptedModel("Hello."), max_cost=0.5) as rig:
        await rig.say()
        assert (await rig.until("turn_error")).code == "limit"
    assert rig.model.requests == []
