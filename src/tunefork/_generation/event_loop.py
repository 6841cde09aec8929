"""Running users' `async` rewards and tools, in the calling thread wherever that is possible."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

# By process, since a fork cannot use its parent's. A lock or a client belongs to the first loop that uses it.
# Tools and rewards each have their own, since under a lag they run at the same time.
_event_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def awaited(awaitable: Awaitable[Any], user: str = "") -> Any:
    loop = _event_loops.get((os.getpid(), user))
    if loop is None or loop.is_running():  # As one does that was left hung in a thread.
        loop = _event_loops[os.getpid(), user] = asyncio.new_event_loop()
    task = asyncio.ensure_future(awaitable, loop=loop)
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(loop.run_until_complete(task))
        except BaseException as error:  # noqa: BLE001 (the caller raises it)
            task.cancel()
            outcome.set_exception(error)

    if _has_running_loop():
        # A notebook's thread has a loop already, which is waiting for this very call.
        threading.Thread(target=run, daemon=True).start()
    else:
        run()
    return outcome.result()


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False
