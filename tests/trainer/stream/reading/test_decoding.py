"""What the stream says about the fields of its messages."""

from tests.support.project import DAY2
from tests.support.simulated.shop import DAY_ROWS


def test_a_field_that_no_message_has_is_named_even_if_all_events_are_passed_over(streaming_shop, capsys):
    old_events = streaming_shop.events(DAY2)
    for event in old_events:
        event["prices"] = event.pop("price")
    streaming_shop.send(old_events)
    result = streaming_shop.stream()
    assert (result["passed_over"], result["trained_rows"], result["delta"]) == (DAY_ROWS, 0, None)
    warning = 'no message so far has "price", which features.price needs, so it is null. Did you mean "prices"'
    assert warning in capsys.readouterr().err
