"""A state that cannot be loaded is reported, and holds no delta up."""

from features.columns.days import Days
from recmill.api import commands
from tests.support.project import DAY3, DAY4
from tests.support.servers import http_request, server_thread
from trainer.config.sections.serving import ServeSpec
from trainer.server.app import ScoringService, make_app


def test_deltas_go_on_beside_a_damaged_state(live):
    commands.export(live.load()), commands.promote(live.load(), force=True)  # a version that no other test shares
    follower = live.follower()
    export, serving_day = follower.current.scorer.export, follower.current.state
    commands.refresh(live.load(), Days.parse(DAY3))
    (side_table,) = export.newest_state().checksums
    export.files.remove(side_table), export.files.write(side_table, b"damaged")

    with server_thread(make_app(ScoringService(follower, ServeSpec(), None))) as port:
        assert not follower.poll()
        # The second run of the stream begins a line of its own, for which the server loads the weights anew.
        for day in (DAY3, DAY4):
            live.send(live.events(day)[:300])
            published = live.stream("promote.max_auc_drop=1", "stream.start=earliest")["delta"]
            assert follower.poll()
            health = http_request(port, "/health")[1]
            assert (health["status"], health["state"], health["delta"]) == ("behind", serving_day, published)
            assert "state-000001.json" in health["problem"] and "checksum is wrong" in health["problem"]

        assert commands.refresh(live.load(), Days.parse(DAY3))["refreshed"]
        assert follower.poll()
        health = http_request(port, "/health")[1]
        assert (health["status"], health["state"], health["delta"]) == ("ok", DAY3, published)
