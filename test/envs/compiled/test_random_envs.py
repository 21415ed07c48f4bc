"""Random env programs give the same results from `compile_env` as from `make_env`.

`--search MINUTES -s` goes on with further seeds, from `--search-seed`. To run one seed and print
its source: `pytest THIS_FILE -s -k one_seed --search-seed SEED`.
"""

import itertools
import re
import time
import traceback
from collections import Counter
from contextlib import closing

import pytest
import torch
from support.env_programs import INFO_KEYS, generate, raises

from torchrl_ext import compile_env, make_env
from torchrl_ext.envs.compiled.errors import Disagreement
from torchrl_ext.errors import UsageError

NUM_ENVS, STEPS = 8, 40
SEEDS = range(10)

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")


def assert_same(ours, real, when):
    keys = set(real.keys(True, True))
    assert set(ours.keys(True, True)) == keys, f"The keys differ {when}."
    for key in sorted(keys, key=str):
        rtol, atol = (1e-5, 1e-6) if real[key].is_floating_point() else (0, 0)
        torch.testing.assert_close(
            ours[key],
            real[key],
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, key=key: f"{key} differs {when}. {text}",
        )


def play(env, actions, interruptions):
    """The result of each reset and step, with words for when that is."""
    now = env.reset()
    yield "at the first reset", now.clone()
    for step, (action, interrupted) in enumerate(zip(actions, interruptions, strict=True)):
        after = env.step(now.update(action.clone()))["next"]
        yield f"at step {step}", after.clone()
        now, due = after.exclude("reward"), after["done"] | interrupted
        if due.any():
            now = env.reset(now.set("_reset", due)).exclude("_reset")
            yield f"at the reset after step {step}", now.clone()


def compare(ours, real):
    """Two plays agree up to their end, or up to an error of the same type."""
    when = "at the start"
    while True:
        try:
            when, expected = next(real)
        except StopIteration:
            return
        except Exception as error:
            expected_error = error
            break
        assert_same(next(ours)[1], expected, when)
    try:
        next(ours)
    except Exception as error:
        if type(error) is not type(expected_error):
            error.add_note(f"The real env raises {expected_error!r}.")
            raise
    else:
        raise AssertionError(f"Only the real env raises {expected_error!r}. They agreed {when}.")


def is_the_envs_own(error, program, path):
    """Whether the real env raises such an error, for when it cannot be run alongside."""
    if isinstance(error, UsageError):
        return False
    if traceback.extract_tb(error.__traceback__)[-1].filename == str(path):
        return True
    return any(type(raises(program.source, 400, seed)) is type(error) for seed in range(10))


def try_seed(seed, path):
    """Why the seed's program is refused, or None if it compiles and is right. Else it raises."""
    program = generate(seed)
    path.write_text(program.source)
    name = f"py:{path}:Env"
    try:
        ours = compile_env(name, NUM_ENVS, seed=seed, info_keys=INFO_KEYS)
    except Disagreement:
        raise
    except UsageError as error:
        return str(error)
    except Exception as error:
        if is_the_envs_own(error, program, path):
            return f"The env itself raises {type(error).__name__}."
        raise
    with closing(ours), closing(make_env(name, NUM_ENVS, seed=seed, info_keys=INFO_KEYS)) as real:
        assert ours.specs == real.specs
        torch.manual_seed(seed)
        actions = [real.full_action_spec.rand() for _ in range(STEPS)]
        interruptions = torch.rand(STEPS, NUM_ENVS, 1) < 0.04
        if not program.draws:
            compare(play(ours, actions, interruptions), play(real, actions, interruptions))
            return None
        try:  # Under the same draws, only the compiled env can compare itself with the real one.
            list(play(ours, actions, interruptions))
        except Exception as error:
            if not is_the_envs_own(error, program, path):
                raise
    return None


def reason(refusal, path):
    """A refusal without the program's file, lines and numbers, so that like ones count together."""
    quoted = {line.strip() for line in path.read_text().splitlines()}
    lines = [line.strip() for line in refusal.splitlines() if line.strip() not in quoted]
    text = re.sub(rf"\S*{re.escape(path.stem)}\S*", "FILE", " ".join(lines))
    return re.sub(r"(?<![a-z\d])\d+", "N", text)[:200]


def search(seeds, folder):
    """Try the seeds, and keep the file of each failure. Returns how many compile, and those."""
    compiled, refusals, failures = 0, {}, []
    for seed in seeds:
        path = folder / f"program_{seed}.py"
        try:
            refusal = try_seed(seed, path)
        except Exception as error:
            failures.append(seed)
            notes = getattr(error, "__notes__", [])
            print(f"\nFailure seed {seed}: {error!r:.600}", *notes, path, sep="\n", flush=True)
            continue
        if refusal is None:
            compiled += 1
        else:
            refusals[seed] = reason(refusal, path)
        path.unlink()
    tried = compiled + len(refusals) + len(failures)
    print(f"\nTried {tried}, compiled {compiled}, refused {len(refusals)}, failed {len(failures)}")
    for text, count in Counter(refusals.values()).most_common(15):
        first = next(seed for seed in refusals if refusals[seed] == text)
        print(f"{count:5} times, as for seed {first}: {text}")
    return compiled, failures


def test_a_seed_repeats_its_program_and_most_programs_run():
    programs = [generate(seed) for seed in SEEDS]
    assert generate(SEEDS[0]) == programs[0]
    assert sum(raises(each.source, STEPS) is None for each in programs) >= 0.8 * len(SEEDS)


@pytest.mark.slow
def test_most_programs_compile_and_none_differs(tmp_path):
    compiled, failures = search(SEEDS, tmp_path)
    assert not failures
    assert compiled > len(SEEDS) / 2


@pytest.mark.parametrize("seed", range(len(SEEDS), len(SEEDS) + 3))
def test_torchs_ops_pass_the_comparison_with_the_real_env(seed, tmp_path, monkeypatch):
    """That comparison allows for torch's `sqrt`, which is not rounded as NumPy's is."""
    monkeypatch.setattr("torchrl_ext.envs.compiled.compilation._compile_natively", lambda *_: None)
    path = tmp_path / f"program_{seed}.py"
    path.write_text(generate(seed).source)
    with closing(compile_env(f"py:{path}:Env", 2, seed=seed, info_keys=INFO_KEYS)) as env:
        assert env._runners["step"].native is None


def test_one_seed(request, tmp_path):
    seed = request.config.getoption("--search-seed")
    if request.config.getoption("--search"):
        pytest.skip("the search begins with this seed")
    path = tmp_path / f"program_{seed}.py"
    print(f"\n{path}\n{generate(seed).source}")
    print(try_seed(seed, path) or "It compiles, and is right.")


def test_search(request, tmp_path):
    minutes = request.config.getoption("--search")
    if not minutes:
        pytest.skip("needs --search MINUTES")
    end, first = time.monotonic() + 60 * minutes, request.config.getoption("--search-seed")
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first))
    _, failures = search(seeds, tmp_path)
    assert not failures
