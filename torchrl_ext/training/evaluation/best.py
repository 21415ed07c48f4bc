"""The policy of `best.pt`. Another takes its place only by a score that can be compared."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchrl_ext.config import yaml_text
from torchrl_ext.deployment.saved_team import saved_policy
from torchrl_ext.envs.restoring import curriculum_of, with_statistics
from torchrl_ext.errors import UsageError
from torchrl_ext.training import saving
from torchrl_ext.training.learner import Learner

Result = dict[str, Any]


class Best:
    """It is evaluated again after a resume, and whenever a curriculum has moved on.

    Args:
        learner: Has the present policy.
        saved: What `best.pt` holds, if the run has one.
    """

    def __init__(self, learner: Learner, saved: dict[str, Any] | None) -> None:
        self._learner, self._saved = learner, saved
        self._result: Result = {} if saved is None else {"eval_return": saved["eval_return"]}
        self._curriculum: Any = None  # At its last score.

    def is_beaten_by(self, result: Result, score: Callable[[dict[str, Any]], Result]) -> bool:
        """Whether the present policy is better. `score` evaluates the agent in a saved env."""
        if not _rank(result) or self._saved is None:
            return bool(_rank(result))
        env = saving.env_state(self._learner)
        curriculum, before = _comparable(curriculum_of(env)), _rank(self._result)
        if curriculum != self._curriculum:
            self._result, self._curriculum = self._score_again(self._saved, env, score), curriculum
        # Of two that are equal on a task that has changed, take the one that has trained on it.
        return _rank(result) > _rank(self._result) or _rank(result) == _rank(self._result) != before

    def keep(self, result: Result) -> dict[str, Any]:
        """Take the present policy. Returns the state for `best.pt`."""
        config, self._result = self._learner.config, result
        state = saving.snapshot(self._learner)
        state["eval_return"] = result["eval_return"]
        self._saved = copy.deepcopy({part: state[part] for part in ("policies", "env")})
        self._saved["config"] = yaml_text.dump(config)
        self._curriculum = _comparable(curriculum_of(state["env"]))
        return state

    def summary(self) -> Result:
        return {"best_eval_return": self._result["eval_return"]} if self._result else {}

    def _score_again(
        self, saved: dict[str, Any], env: dict[str, Any], score: Callable[[dict[str, Any]], Result]
    ) -> Result:
        agent = self._learner.algorithm.agent
        present = copy.deepcopy(agent.state_dict())
        try:
            saved_policy(saved, self._learner.env).resume(agent, self._learner.env)
        except UsageError:  # It is another run's.
            return {"eval_return": None}
        else:
            return score(with_statistics(env, saved["env"]))
        finally:
            agent.load_state_dict(present)


def _rank(result: Result) -> tuple[float, ...]:
    """Fewer episodes that diverged come before a higher return."""
    score = result["eval_return"]
    if score is None or not math.isfinite(score):
        return ()
    return -(result.get("eval_diverged") or 0), score


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _comparable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value.tolist() if isinstance(value, Tensor) else value
