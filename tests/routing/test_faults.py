import pytest

from tests.routing.faults import FAULTS, run_turns

pytestmark = pytest.mark.slow


async def test_against_a_failing_server_each_turn_is_whole_or_a_typed_error():
    counts = await run_turns(sessions=40, turns_each=3)
    assert all(counts[fault] for fault in FAULTS)
    assert counts["answered after a fallback"] > 0
