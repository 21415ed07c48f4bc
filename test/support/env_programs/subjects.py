"""What a program may be about, and the subjects that are its inputs: actions and draws."""

from dataclasses import dataclass

from support.env_programs.grammar import Rules, rules


@dataclass
class Subject:
    """Its parts may hold literals such as `$digit`.

    Attributes:
        rules: The templates that it adds.
        module: Definitions before the env's class.
        init: Statements of `__init__`.
        reset: Statements of `reset`.
        shown: Flat lists and arrays for the observation, with commas between.
    """

    rules: Rules
    module: str = ""
    init: str = ""
    reset: str = ""
    shown: str = ""


def action(space: str, **texts: str) -> Subject:
    return Subject(rules(**texts), init=f"self.action_space = {space}")


# The first template of `int` and of `float` gives a step its first `n` and `x`.
ACTIONS = [
    action(
        "spaces.Discrete(7)",
        int="int(action)",
        float="(action - 3) * 0.3",
        npint="action",
        bool="action == $digit; action in (0, 2)",
    ),
    action(
        "spaces.Discrete(9, start=-4)",
        int="int(action)",
        float="float(action) / 3",
        npint="action",
        bool="action < 0",
    ),
    action(
        "spaces.MultiDiscrete([3, 5, 4, 9])",
        int="int(action[3]); int(action[$slot])",
        float="action[1] / 3 - 0.5",
        npint="action[$slot]",
        ints="action",
    ),
    action(
        "spaces.Box(-2, 2, (4,), np.float32)",
        int="int(action[0] * 9)",
        float="action[1]; action[$slot]; float(action[$slot])",
        floats="action",
        bool="action[$slot] > 0",
    ),
    action(
        "spaces.Dict(kind=spaces.Discrete(5), force=spaces.Box(-1, 1, (4,), np.float32))",
        int='int(action["kind"])',
        float='action["force"][0]; float(action["force"][$slot])',
        npint='action["kind"]',
        floats='action["force"]',
    ),
]

DRAWS = Subject(
    rules(
        int="""
            int(self.np_random.integers(-3, 9)); random.randint(-2, 5); random.randrange(6)
            np.random.randint(7); random.choice([2, 3, 11]); int(self.np_random.poisson(2.5))
            int(self.np_random.choice(3, p=[0.2, 0.5, 0.3])); random.randint(0, $int % 5)
        """,
        npint="self.np_random.integers(5); self.np_random.choice([1, 4, 9])",
        float="""
            self.np_random.random(); self.np_random.uniform(-1, 2); random.uniform(-1, 1)
            np.random.rand(); random.gauss(0, 1); np.random.randn(); self.np_random.exponential(0.5)
            self.np_random.normal($float, 0.3)
        """,
        bool="random.random() < 0.3; self.np_random.random() < 0.5",
        ints="self.np_random.integers(0, 9, size=4); self.np_random.permutation(4)",
        floats="self.np_random.normal(size=4); np.random.uniform(-1, 1, 4)",
        statement="""
            self.floats[:] = self.np_random.uniform(-1, 1, 4)

            while True:
                @v = random.randint(0, 5)
                if @v != n % 6:
                    break
            n = @v
        """,
    )
)
