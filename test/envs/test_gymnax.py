import json

import pytest
import torch
from support.contract import Contract, classic
from support.launch import finish, torchrun

from torchrl_ext import make_env, wrap_env

pytestmark = [pytest.mark.extra("gymnax"), pytest.mark.filterwarnings("error:torchrl_ext")]
SHORT = {"max_steps_in_episode": 12}


def own():
    import gymnax

    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(**SHORT)


class TestGymnax(Contract):
    @pytest.fixture(params=["make_env", "wrap_env"])
    def case(self, request):
        if request.param == "wrap_env":
            return classic(lambda n, seed: wrap_env(own(), n, seed=seed))
        return classic(lambda n, seed: make_env("gymnax:CartPole-v1", n, seed=seed, params=SHORT))


@pytest.mark.parametrize("name", ["Pendulum-v1", "Breakout-MinAtar"])
def test_other_spaces_and_info(name):
    env = make_env(f"gymnax:{name}", 2, seed=0, info_keys=["discount"])
    data = env.rollout(40, break_when_any_done=False)
    assert env.observation_spec.is_in(data["next"][:, -1].select(*env.observation_spec.keys()))
    assert torch.equal(data["next", "info", "discount"] == 0, data["next", "terminated"])


def test_ppo_solves_cartpole_on_two_ranks(tmp_path):
    words = ["ppo/cartpole", "env.name=gymnax:CartPole-v1", "run_dir=run", "device=cpu"]
    finish(torchrun(tmp_path, "-m", "torchrl_ext", "train", *words))
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["eval_return"] >= 475


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        make_env("gymnax:CartPole")
    with pytest.raises(ValueError, match="gravitas"):
        make_env("gymnax:CartPole-v1", params={"gravitas": 1})
