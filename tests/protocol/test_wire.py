import select

from hypothesis import given
from hypothesis import strategies as st

from envpool_svc.protocol import wire
from envpool_svc.protocol.messages import Actions, Close, Stepped


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_interleaved_messages_arrive_whole_wherever_reads_end(sizes, random):
    messages = {sender: Actions(bytes([sender]) * size) for sender, size in enumerate(sizes)}
    queues = [list(wire.packets(sender, message)) for sender, message in messages.items()]
    assert all(len(packet) <= select.PIPE_BUF for queue in queues for packet in queue)
    stream = b""
    while any(queues):
        stream += random.choice([queue for queue in queues if queue]).pop(0)
    cut, reader = random.randint(0, len(stream)), wire.Reader()
    found = reader.feed(stream[:cut]) + reader.feed(stream[cut:])
    assert dict(found) == messages


def test_a_message_without_its_start_or_its_end_is_dropped():
    first, *rest = wire.packets(1, Actions(b"a" * 20_000))
    whole = b"".join(wire.packets(1, Actions(b"b" * 20_000)))
    for broken in (first, b"".join(rest)):
        assert wire.Reader().feed(broken + whole) == [(1, Actions(b"b" * 20_000))]


def test_a_message_keeps_its_class():
    for message in (None, Close(), Stepped(None, 0.5), wire.StepCommand(0, None), wire.StepCommand(4, [7])):
        ((sender, found),) = wire.Reader().feed(b"".join(wire.packets(3, message)))
        assert (sender, type(found), found) == (3, type(message), message)
