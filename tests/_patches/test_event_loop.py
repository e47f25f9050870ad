import asyncio
import socket

import pytest

from lit_rlhf._patches.event_loop import LoopForClients


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(("make_loop", "is_read"), [(LoopForClients, True), (asyncio.SelectorEventLoop, False)])
def test_closing_a_finalised_transport_leaves_the_next_connection_alone(make_loop, is_read):
    async def run():
        ours, theirs = socket.socketpair()
        number = ours.fileno()
        forgotten, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
        forgotten.pause_reading()
        forgotten.__del__()
        theirs.close()

        ours, theirs = socket.socketpair()
        assert ours.fileno() == number
        reader, writer = await asyncio.open_connection(sock=ours)
        forgotten.close()
        with theirs:
            theirs.send(b"reply")
            done, _ = await asyncio.wait([asyncio.create_task(reader.read(5))], timeout=0.5)
        writer.close()
        return bool(done)

    with asyncio.Runner(loop_factory=make_loop) as runner:
        assert runner.run(run()) == is_read
