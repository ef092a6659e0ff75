import asyncio

from relay.countdown import Countdown


async def test_only_its_latest_start_counts():
    loop, rung = asyncio.get_running_loop(), asyncio.Queue()
    countdown = Countdown(lambda: rung.put_nowait(loop.time()))
    for first, second in ((0.001, 0.03), (1000, 0.01)):
        began = loop.time()
        countdown.start(first)
        countdown.start(second)
        assert await rung.get() >= began + second - 0.002  # uvloop rounds to milliseconds.
    assert rung.empty()


async def test_it_is_silent_once_stopped_and_cannot_start_once_closed():
    rung = []
    stopped, closed, last = (Countdown(lambda name=name: rung.append(name)) for name in "scl")
    stopped.start(0.001)
    stopped.stop()
    closed.close()
    closed.start(0.001)
    last.start(0.01)
    while not rung:
        await asyncio.sleep(0.001)
    assert rung == ["l"]
    stopped.start(0.001)
    while len(rung) < 2:
        await asyncio.sleep(0.001)
    assert rung == ["l", "s"]
