"""Write checkpoints without holding up the other ranks."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from minasr.distributed import World


class Writer:
    """With several ranks, the first writes on a thread of its own while all of them train on."""

    def __init__(self, world: World) -> None:
        self.world, self.in_background = world, world.size > 1
        self.thread, self.pending = ThreadPoolExecutor(1), list[Future]()

    def submit(self, write: Callable[[], object]) -> None:
        """Writes happen in the order that they are given."""
        if not self.in_background:
            write()
        elif self.world.rank == 0:
            self.pending.append(self.thread.submit(write))

    def wait(self) -> None:
        """Every rank must call this, and every rank gets the error of a write that failed."""
        pending, self.pending = self.pending, []
        self.world.on_rank_zero(lambda: any(write.result() for write in pending))

    def close(self) -> None:
        """Finish what was begun, even when a run ends with an error. It asks nothing of the other ranks."""
        self.thread.shutdown()
