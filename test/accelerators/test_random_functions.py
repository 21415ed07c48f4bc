"""Random functions whose whole world lies on a card, against the plain ones there."""

import pytest
import torch
from support import cuda
from support.functions import check_program, draw_program

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize("seed", range(2 if cuda.ACTIVE else 24))  # The stand-in is slow.
def test_a_random_function(card, seed):
    is_split = seed % 3 == 0
    with card.activate(), torch.device(card.torch):
        check_program(*draw_program(seed, awkward=1.5 if is_split else 0.3), readable=is_split)
