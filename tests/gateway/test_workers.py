"""Small runs of the loads that tests/bench/gateway.py measures."""

from tests.gateway.fleet import crowd, fleet, large_file, shared_sessions
from tests.storage.backends import arguments_for


async def test_two_workers_on_postgresql_serve_a_crowd_and_share_sessions(tmp_path):
    async with fleet(2, arguments_for("encrypted servers", tmp_path)) as workers:
        await crowd(workers, 40)
        await shared_sessions(workers, users=3, turns=6)
        await large_file(workers, 3)
