"""Training on cards."""

import json
import warnings

import pytest
import torch
from support import npu
from support.launch import finish, torchrun
from support.runs import saved_buffers

from torchrl_ext import resolve_device, train
from torchrl_ext.algorithms.replay.storage import Replay
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.distributed import Ranks
from torchrl_ext.runs.tables import read_rows
from torchrl_ext.training.evaluation.saved_runs import evaluate_run

pytestmark = [pytest.mark.accelerator, pytest.mark.filterwarnings("error:torchrl_ext")]

SMALL = {
    "env.num_envs": 4,
    "rollout_steps": 8,
    "total_frames": 96,
    "algo.epochs": 1,
    "algo.minibatches": 2,
    "model.hidden": [8],
    "eval.episodes": 2,
    "eval.max_steps": 5,
    "fuse": True,
}


@pytest.mark.also_simulated
@pytest.mark.parametrize(
    ("env", "path", "more"),
    [
        ("torch:Pendulum", "fused", {"algo.lr_schedule": "adaptive"}),
        ("gym:CartPole-v1", "split", {"precision": "bfloat16"}),
    ],
)
def test_a_run_moves_between_a_card_and_the_cpu(card, tmp_path, env, path, more):
    warnings.filterwarnings("ignore", "torchrl_ext: this CPU emulates")
    settings = {**SMALL, **more, "env.name": env, "run_dir": tmp_path}
    summary = train("ppo", {**settings, "device": str(card)})
    assert (summary["device"], summary["collector_path"]) == (str(card), path)
    on_cpu = evaluate_run(TrainedRun(tmp_path, [("device", "cpu")]))
    assert on_cpu["eval_length"] == 5
    assert train("ppo", {**settings, "device": "cpu", "total_frames": 128})["frames"] == 128
    assert train("ppo", {**settings, "device": str(card), "total_frames": 160})["frames"] == 160


@pytest.mark.also_simulated
@pytest.mark.parametrize(
    ("name", "env", "on_host"),
    [("sac", "torch:Pendulum", False), ("td3", "Pendulum-v1", True), ("dqn", "CartPole-v1", False)],
)
def test_off_policy_runs_learn_on_a_card_and_resume_on_the_cpu(card, tmp_path, name, env, on_host):
    algo = {"random_frames": 32, "batch_size": 8, "buffer_frames": 200, "updates_per_frame": 0.25}
    settings = {key: value for key, value in SMALL.items() if not key.startswith("algo.")}
    settings |= {"algo": {**algo, "buffer_on_host": on_host}, "env.name": env, "run_dir": tmp_path}
    assert train(name, {**settings, "device": str(card)})["device"] == str(card)
    assert [row["updates"] for row in read_rows(tmp_path / "metrics.csv")] == ["8"] * 3
    train(name, {**settings, "device": "cpu", "total_frames": 128})
    assert saved_buffers(tmp_path)[0]["now.observation"].isfinite().all(1).sum() == 128


@pytest.mark.also_simulated
@pytest.mark.parametrize("on_host", [False, True])
def test_minibatches_reach_the_card_as_they_were_drawn(card, on_host):
    config = SACConfig(buffer_frames=1000, batch_size=4, buffer_on_host=on_host)
    with card.activate():
        replay = Replay({"n": torch.tensor(0)}, config, Ranks(card), 1)
        replay.add({"n": torch.arange(1000, device=card.torch)})
        torch.manual_seed(0)
        loads = [replay.minibatches.data["n"][: 4 * count].clone() for count in replay.loads(100)]
    torch.manual_seed(0)
    drawn = torch.randint(1000, (400,), device="cpu" if on_host else card.torch)
    assert torch.equal(torch.cat(loads).cpu(), drawn.cpu())
    assert replay._room["n"].is_cpu == on_host and loads[0].device == card.torch


@pytest.mark.simulated
def test_a_gradient_that_tracing_loses_in_an_unforeseen_way_is_caught(
    card, tmp_path, hidden_gradient
):
    settings = {**SMALL, "env.name": "Pendulum-v1", "model.recurrent": "lstm", "total_frames": 12}
    settings |= {"rollout_steps": 3, "model.recurrent_size": 4}
    with pytest.warns(UserWarning, match="unfused: .*tracing cannot see"):
        train("ppo", {**settings, "device": str(card), "run_dir": tmp_path})
    state = torch.load(next((tmp_path / "checkpoints").iterdir()), "cpu")["algorithm"]
    assert (state["optimizer"]["square"] > 0).float().mean() > 0.95


@pytest.mark.also_simulated
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_tf32_holds_while_training_and_no_longer(card, tmp_path, counts, precision):
    settings = {**SMALL, "env.name": "Pendulum-v1", "total_frames": 32, "precision": precision}
    assert train("ppo", {**settings, "device": str(card), "run_dir": tmp_path})["frames"] == 32
    assert not card.tf32_enabled()
    assert npu.backend is None or (counts["hf32 products"] > 0) == (precision == "tf32")


@pytest.mark.simulated
def test_auto_keeps_small_networks_off_a_card_such_as_apples(card, tmp_path, monkeypatch, capsys):
    def device(folder, **more):
        settings = {**SMALL, "env.name": "Pendulum-v1", "total_frames": 32, "fuse": False, **more}
        return train("ppo", {**settings, "run_dir": tmp_path / folder})["device"]

    assert device("old") == "npu:0" and "auto" not in capsys.readouterr().out.split(", in ")[0]
    monkeypatch.setattr(type(card), "min_useful_flops", 1e5)
    assert device("small") == "cpu"
    assert "1 x cpu (auto: the actor takes 0.0 MFLOP" in capsys.readouterr().out
    assert device("wide", **{"model.hidden": [64, 64]}) == "npu:0"
    assert device("pixels", **{"env.name": "gym:support.tasks:Picture-v0"}) == "npu:0"
    assert device("explicit", device="npu:1") == "npu:1"
    assert device("old", total_frames=64) == "npu:0" == str(resolve_device("auto"))


@pytest.mark.stand_in
def test_out_of_memory_says_what_to_lower(card, tmp_path):
    from support.cuda.runtime import free_memory

    settings = {**SMALL, "env.name": "torch:Pendulum", "env.num_envs": 5000}
    settings |= {"rollout_steps": 500, "total_frames": 2_500_000, "device": str(card)}
    torch.cuda.empty_cache()
    with (
        free_memory(card.torch.index, 64 << 20),
        pytest.raises(RuntimeError, match="cuda:1 ran out of memory. Lower env.num_envs"),
    ):
        train("ppo", {**settings, "run_dir": tmp_path})


@pytest.mark.simulated
def test_two_ranks_over_hccl_and_sharing_a_card(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(f"""
import json, os
from support import npu
npu.install()
from torchrl_ext import resolve_device, train
from torchrl_ext.fusion.ir import dispatcher
settings = {{**{SMALL}, "env.name": "torch:Pendulum", "distributed.check_every": 1}}
settings |= {{"algo.max_grad_norm": 1e-3, "algo.lr": 0.1}}  # The card's norm differs by rank.
own = train("ppo", {{**settings, "device": "npu", "run_dir": "own"}})
calls, rank = npu.counts.pop("hccl"), int(os.environ["RANK"])
peaks = npu.backend.peak_bytes(rank), npu.backend.peak_bytes(1 - rank)
try:
    train("ppo", {{**settings, "device": "npu:1", "run_dir": "refused"}})
except ValueError as error:
    refusal = str(error)
settings["distributed.share_cards"] = True
shared = train("ppo", {{**settings, "device": "npu:1", "run_dir": "shared"}})
json.dump([own, calls, peaks, refusal, shared, npu.counts["hccl"]], open(os.environ["RANK"], "w"))
""")
    finish(torchrun(tmp_path, script))
    reports = [json.loads((tmp_path / rank).read_text()) for rank in "01"]
    for own, calls, (used, other), refusal, shared, shared_calls in reports:
        assert calls >= 6 and used > 0 and other == 0
        assert own == reports[0][0]
        assert "Ranks 0 and 1 are on the same accelerator" in refusal
        assert shared["world_size"] == 2 and shared_calls == 0
    assert torch.load(next((tmp_path / "own/checkpoints").iterdir()), "cpu")["frames"] == 128
