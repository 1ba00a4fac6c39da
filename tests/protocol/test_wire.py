import pickle
import select

from hypothesis import given
from hypothesis import strategies as st

from envpool_svc.protocol import wire


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_interleaved_messages_arrive_whole_wherever_reads_end(sizes, random):
    messages = {sender: bytes([sender]) * size for sender, size in enumerate(sizes)}
    queues = [list(wire.message_packets(sender, message)) for sender, message in messages.items()]
    assert all(len(packet) <= select.PIPE_BUF for queue in queues for packet in queue)
    stream = b""
    while any(queues):
        stream += random.choice([queue for queue in queues if queue]).pop(0)
    cut, reader = random.randint(0, len(stream)), wire.Reader()
    found = reader.feed(stream[:cut]) + reader.feed(stream[cut:])
    assert {sender: pickle.loads(payload) for sender, _, payload in found} == messages


def test_a_message_without_its_start_or_its_end_is_dropped():
    first, *rest = wire.message_packets(1, b"a" * 20_000)
    whole = b"".join(wire.message_packets(1, b"b" * 20_000))
    for broken in (first, b"".join(rest)):
        assert [pickle.loads(payload) for _, _, payload in wire.Reader().feed(broken + whole)] == [
            b"b" * 20_000
        ]
