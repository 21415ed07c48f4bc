"""Several agents on an accelerator."""

import pytest

pytest.importorskip("pettingzoo")
pytest.importorskip("vmas")

from support.games import Nim, Relay, Unlike
from support.runs import run

pytestmark = [pytest.mark.accelerator, pytest.mark.also_simulated]


@pytest.mark.parametrize(
    ("algo", "env", "keys"),
    [
        ("ppo", Relay, {"model.recurrent": "gru", "env.global_state": True}),
        ("ppo", Nim, {"env.self_play": True, "env.num_envs": 4}),
        ("dqn", Nim, {"env.self_play": True, "env.num_envs": 4, "env.agent_id": True}),
        ("sac", Unlike, {"env.kwargs.max_steps": 4}),
    ],
)
def test_a_run_is_fused_and_resumes_on_the_cpu(card, tmp_path, algo, env, keys):
    keys = keys | {"run_dir": tmp_path / "run", "total_frames": 96}
    summary = run(env, keys | {"device": str(card), "fuse": True}, algo)
    assert (summary["device"], summary["update_path"]) == (str(card), "fused")
    assert summary["collector_path"] != "stock"
    assert env is Nim or summary["eval_return"] == pytest.approx(12 if env is Relay else 8)
    assert run(env, keys | {"total_frames": 128}, algo)["frames"] == 128
