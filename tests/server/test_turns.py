import asyncio

from trisafed.server.network.turns import Turn


def test_a_transfer_that_is_cancelled_as_it_waits_takes_no_turn_with_it():
    async def transfer(turns):
        async with Turn(turns) as turn:
            await turn.take()

    async def play():
        turns = asyncio.Semaphore(1)
        async with Turn(turns) as first:
            await first.take()
            early, late, last = (asyncio.create_task(transfer(turns)) for _ in range(3))
            await asyncio.sleep(0)
            early.cancel()
            await asyncio.wait([early])
        late.cancel()  # just as the turn has come to it
        await asyncio.wait_for(last, 60)
        await turns.acquire()
        return turns.locked()

    assert asyncio.run(play())
