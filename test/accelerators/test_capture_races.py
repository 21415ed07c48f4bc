"""What only a real accelerator can show, as its streams run side by side."""

import pytest
import torch
from support import cuda

pytestmark = pytest.mark.accelerator


def test_a_capture_does_not_change_what_a_running_replay_draws(card):
    if not card.can_capture:
        pytest.skip("it has no graphs")
    with card.activate():
        delay = torch.zeros(8 if cuda.ACTIVE else 1 << 26, device=card.torch)
        drawn, other = torch.zeros(2, 64, device=card.torch)
        generator, stream = card.default_generator(), card.stream()

        def slow_draw():
            for _ in range(300):
                delay.sin_()
            drawn.uniform_()

        slow_draw()
        replay = card.capture(slow_draw, stream, [generator])
        state = generator.get_state()
        expected = torch.rand(64, device=card.torch)
        graphs = []
        for _ in range(3):  # The first time, emptying the allocator's cache may wait by itself.
            generator.set_state(state)
            replay()
            graphs.append(card.capture(other.uniform_, stream, [generator]))
            assert drawn.equal(expected)
