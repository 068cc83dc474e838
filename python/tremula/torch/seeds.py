"""Seeds for sessions, from PyTorch's generator, so that they follow `torch.manual_seed`."""

import torch

State = tuple[int, int]  # A session's: its seed, and how many times that has been drawn from.
_REMEMBERED_CALLS = 4096


def draw_seed() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


class Stream:
    """One model's random numbers, which go on from call to call, so a checkpoint can hold them.

    Unless it is given a seed, it follows PyTorch's generator, from which each call draws a number.
    After a new `manual_seed`, the stream starts again from that number. A number that has come
    before shows that the generator was put back, and the stream goes back to where it was then.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.state: State | None = None if seed is None else (seed % 2**64, 0)
        self.follows_pytorch = seed is None
        self._pytorch_seed: int | None = None
        self._history: dict[int, State] = {}

    def resume(self, seed: int, draws: int = 0) -> None:
        self.state, self._pytorch_seed = (seed % 2**64, draws), None
        self._history.clear()

    def started(self) -> State:
        return self.state or self.for_call()

    def for_call(self) -> State:
        if self.follows_pytorch:
            number, seed = draw_seed(), torch.initial_seed()
            if self.state is None or self._pytorch_seed not in (None, seed):
                self.state = number, 0
            self.state, self._pytorch_seed = self._history.setdefault(number, self.state), seed
            if len(self._history) > _REMEMBERED_CALLS:
                del self._history[next(iter(self._history))]
        assert self.state
        return self.state
