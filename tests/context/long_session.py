"""A scripted session that outgrows its budget many times over."""

import time

from multimodal_kit import Agent, ContextPolicy, Media
from multimodal_kit.testing import ScriptedModel, call
from multimodal_kit.testing.checks import count_tokens
from tests.pictures import last_result, numbered, opened

BUDGET = 8000
ANSWER = "Here is what I make of that, in about as many words as a model would use. " * 3


async def play(session, turns, summarize=True):
    """One upload in five turns. Checks each request, and returns each turn's CPU seconds."""
    model = ScriptedModel(ANSWER, repeat=True)  # it refuses any invalid request
    summarizer = (
        ScriptedModel(ANSWER * 4, repeat=True, id="scripted:summarizer") if summarize else None
    )
    policy = ContextPolicy(max_input_tokens=BUDGET, summarizer=summarizer)
    agent, spent = Agent(model, context_policy=policy), []
    for turn in range(turns):
        name = "lease.png" if turn == 0 else f"photo-{turn}.png"
        files = [Media(numbered(turn, (640, 480)), filename=name)] if turn % 5 == 0 else []
        start = time.process_time()
        await agent.run(f"This is message {turn}. What do you think?", *files, session=session)
        spent.append(time.process_time() - start)
        assert count_tokens(model.requests.pop(), model.capabilities) <= BUDGET
        if summarizer:
            summarizer.requests.clear()

    def view_what_was_found(request):
        return call("view_asset", key=last_result(request).text.splitlines()[1].partition(":")[0])

    finder = ScriptedModel(call("search_history", query="lease"), view_what_was_found, "Found it.")
    await Agent(finder, context_policy=policy).run("Show me the lease.", session=session)
    assert opened(finder.requests[2].media["user_upload_001"]).getpixel((0, 0)) == (0, 0, 7)
    return spent
