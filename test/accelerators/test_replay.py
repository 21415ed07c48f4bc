"""Priorities and hindsight on an accelerator."""

import pytest
import torch
from support.reaching import Point, Walk, save_walks
from support.runs import run, saved_buffers

from torchrl_ext.algorithms.replay.priorities import ONE, PRIORITY, WEIGHT, PrioritizedReplay
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.distributed import Ranks

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.also_simulated,
    pytest.mark.filterwarnings("error:torchrl_ext"),
]


@pytest.mark.parametrize("on_host", [False, True])
def test_frames_are_drawn_by_the_errors_of_the_load_before(card, on_host):
    config = ReplayConfig(buffer_frames=10_000, batch_size=16, buffer_on_host=on_host)
    config.priority_alpha, config.priority_beta, drawn = 0.5, 1, []
    torch.manual_seed(0)
    with card.activate():
        storage = PrioritizedReplay({"n": torch.tensor(0.0)}, config, Ranks(card), 1)
        storage.add({"n": torch.tensor([1.0, 2, 4, 9], device=card.torch)})
        for count in storage.loads(132):
            storage.reader.rewind()
            for _ in range(count):
                drawn.append(storage.reader.next())
                storage.reader.report(drawn[-1]["n"] ** 2)
    numbers, weights = (torch.stack([x[name].cpu() for x in drawn[32:]]) for name in ("n", WEIGHT))
    shares = [(numbers == n).float().mean() for n in (1, 2, 4, 9)]
    assert shares == pytest.approx([1 / 16, 2 / 16, 4 / 16, 9 / 16], abs=0.05)
    torch.testing.assert_close(weights, numbers.amin(1, keepdim=True) / numbers)


@pytest.mark.parametrize(("algo", "env", "on_host"), [("sac", Point, False), ("td3", Walk, True)])
def test_a_run_with_all_parts_is_fused_and_resumes_on_the_cpu(card, tmp_path, algo, env, on_host):
    settings = {"algo.hindsight": True, "algo.prioritized": True, "algo.n_step": 2, "fuse": True}
    settings |= {"algo.buffer_on_host": on_host, "run_dir": tmp_path / "run"}
    if env is Walk:
        settings["algo.demonstrations"] = save_walks(tmp_path / "log.npz", [3, 2])
        settings["model.normalize_observations"] = True
    summary = run(env, {**settings, "device": str(card)}, algo)
    assert (summary["device"], summary["update_path"]) == (str(card), "fused")
    (frames,) = saved_buffers(tmp_path / "run")
    rewards = frames["reward"][frames["steps_to_next_obs"] == 1]
    assert (rewards == 0).any() and len((frames[PRIORITY] / ONE).unique()) > 5
    assert run(env, {**settings, "total_frames": 64, "fuse": False}, algo)["frames"] == 64
