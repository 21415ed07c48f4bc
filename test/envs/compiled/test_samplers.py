"""The samplers against NumPy's and `random`'s own: distributions, result types and errors."""

import inspect
import random
from collections import Counter

import numpy as np
import pytest

from torchrl_ext.envs.compiled.samplers import Generator, Random, RandomState, Stream

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Some thousand comparisons are made.
SIGNIFICANCE = 1e-5
SCALAR_DRAWS = 400
ARRAY_DRAWS = 10_000


class LegacyFunctions(np.random.RandomState):
    """The functions of `numpy.random`, without its global state."""

    ranf = np.random.RandomState.random_sample
    sample = np.random.RandomState.random_sample


LIBRARIES = {Generator: np.random.default_rng, RandomState: LegacyFunctions, Random: random.Random}


def table(text):
    """The calls in the text, which semicolons or lines separate."""
    return [call.strip() for call in text.replace("\n", ";").split(";") if call.strip()]


def cases(numpy="", generator="", legacy="", python=""):
    texts = {Generator: f"{numpy};{generator}", RandomState: f"{numpy};{legacy}", Random: python}
    return [
        pytest.param(cls, call, id=f"{cls.__name__}.{call}")
        for cls, text in texts.items()
        for call in table(text)
    ]


def both(cls, call):
    """The call as two functions: on our class, and on the library's."""
    function = eval(f"lambda rng, size: rng.{call}", {"np": np, "nan": np.nan, "inf": np.inf})
    ours, theirs = cls(Stream(12345)), LIBRARIES[cls](0)
    return lambda size=None: function(ours, size), lambda size=None: function(theirs, size)


def assert_same_frequencies(ours, theirs):
    stats = pytest.importorskip("scipy.stats")
    ours, theirs = Counter(ours), Counter(theirs)
    common = [key for key, count in (ours + theirs).items() if count >= 10]
    rows = [[counts[key] for key in common] for counts in (ours, theirs)]
    rest = [ours.total() - sum(rows[0]), theirs.total() - sum(rows[1])]
    if sum(rest) > 0:
        rows = np.column_stack([rows, rest])
    assert stats.chi2_contingency(rows).pvalue > SIGNIFICANCE


def assert_same_distribution(ours, theirs):
    """Compares each component and their sum, which shows whether they are correlated alike."""
    stats = pytest.importorskip("scipy.stats")
    ours = np.asarray(ours).reshape(len(ours), -1)
    theirs = np.asarray(theirs).reshape(len(theirs), -1)
    pairs = list(zip(ours.T, theirs.T, strict=True))
    if len(pairs) > 1:
        pairs.append((ours.sum(axis=1).round(5), theirs.sum(axis=1).round(5)))
    for a, b in pairs:
        assert stats.ks_2samp(a, b, method="asymp").pvalue > SIGNIFICANCE
        if a.dtype.kind in "iub":
            assert_same_frequencies(a.tolist(), b.tolist())


SIZED = cases(
    numpy="""
    random(size); uniform(-2, 5, size); normal(1, 3, size); normal(2, 0, size)
    standard_normal(size); lognormal(0.5, 0.7, size); exponential(2.5, size)
    standard_exponential(size); laplace(1, 2, size); logistic(1, 2, size); gumbel(1, 2, size)
    rayleigh(2, size); weibull(0, size); weibull(0.5, size); weibull(3, size); pareto(2.5, size)
    triangular(-1, 0, 4, size); triangular(0, 0, 1, size); triangular(0, 1, 1, size)
    gamma(0, 1, size); gamma(0.2, 2, size); gamma(1, 1, size); gamma(40, 0.5, size)
    beta(0.3, 0.4, size); beta(2, 5, size); beta(0.5, 30, size)
    dirichlet([0.4, 1, 6], size); multivariate_normal([1, -1], [[2, -1], [-1, 3]], size)
    multivariate_normal([0, 1], [[1, 1], [1, 1]], size)
    poisson(0, size); poisson(0.3, size); poisson(15.9, size); poisson(16, size); poisson(1e6, size)
    binomial(0, 0.5, size); binomial(1, 0.2, size); binomial(64, 0.7, size)
    binomial(65, 0.3, size); binomial(100, 0.95, size); binomial(100, 1, size)
    binomial(10**6, 1e-5, size); binomial(10**6, 0.6, size)
    geometric(1, size); geometric(0.4, size); geometric(0.001, size)
    multinomial(7, [0.2, 0, 0.5, 0.3], size); multinomial(200, [0.02, 0.6, 0.38], size)
    multinomial(5, [0.2, 0.2], size)
    choice(7, size); choice([3, 1, 8], size); choice(range(20, 2, -3), size)
    choice(5, size, p=[0, 0.1, 0.6, 0.3, 0])
    """,
    generator="""
    integers(6, size=size); integers(-3, 4, size, endpoint=True); integers(2, None, size, bool)
    integers(0, 3 * 2**61, size); integers(0, 2**62, size) % 8; integers(0, 3 * 2**50, size)
    random(size, np.float32); standard_normal(size, np.float32); dirichlet([0, 1, 2], size)
    """,
    legacy="""
    randint(-3, 4, size); random_sample(size); ranf(size); sample(size); uniform(5, 2, size)
    """,
)


@pytest.mark.parametrize(("cls", "call"), SIZED)
def test_scalars_and_arrays_have_the_library_s_distribution(cls, call):
    ours, theirs = both(cls, call)
    expected = theirs(ARRAY_DRAWS)
    assert_same_distribution(ours(ARRAY_DRAWS), expected)
    if cls is Generator or not hasattr(Generator, call.partition("(")[0]):
        assert_same_distribution([ours() for _ in range(SCALAR_DRAWS)], expected)


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        generator="""
        uniform([0, 5], [1, 9], (size, 2)); normal([0, 5], [1, 0.1], (size, 2))
        integers([0, -5], [3, 2**50], (size, 2)); gamma([0.3, 4], 2, (size, 2))
        beta([0.3, 4], 2, (size, 2)); poisson([2, 40], (size, 2)); poisson([0, 7], (size, 2))
        binomial([3, 20], [0.5, 0.1], (size, 2)); binomial([0, 5, 90, 90], 0.3, (size, 4))
        binomial(500, [0, 0.01, 0.8, 1], (size, 4)); geometric([0.2, 1], (size, 2))
        multinomial([3, 9], [[0.5, 0.5], [0.1, 0.9]], (size, 2))
        multinomial([3, 99], [0.5, 0.5, 0, 0], (size, 2))
        beta(1e-4, 3e-4, size).round(3); dirichlet([1e-4, 2e-4, 1e-4], size).round(3)
        """,
        legacy="rand(size, 2); randn(size, 2)",
    ),
)
def test_array_and_extreme_parameters_give_the_library_s_distribution(cls, call):
    ours, theirs = both(cls, call)
    assert_same_distribution(ours(ARRAY_DRAWS), theirs(ARRAY_DRAWS))


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        python="""
        random(); uniform(3, -1); randint(-2, 3); randrange(5); randrange(2, 12, 3)
        randrange(10, 0, -4); randrange(2**70) / 2**70; getrandbits(3); getrandbits(53)
        gauss(1, 2); normalvariate(1, 2); lognormvariate(0, 0.5); expovariate(3); expovariate(-3)
        triangular(); triangular(1, 5, 2); triangular(5, 1, 2); triangular(0, 1, 2)
        betavariate(0.4, 0.6); betavariate(3, 2); gammavariate(0.5, 2); gammavariate(6, 0.5)
        sample(range(10**12), 2); sample(range(50), 40)[::13]; sample(range(10**6), 33)[::16]
        """
    ),
)
def test_python_s_numbers_have_the_library_s_distribution(cls, call):
    ours, theirs = both(cls, call)
    expected = [theirs() for _ in range(5 * SCALAR_DRAWS)]
    assert_same_distribution([ours() for _ in range(2 * SCALAR_DRAWS)], expected)


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        numpy="""
        permutation(4); permutation(["a", "b", "c"]); permutation(range(2, 11, 3))
        permutation([[1, 2], [3, 4], [5, 6]]); choice(["up", "down"], p=[0.8, 0.2])
        choice(4, 4, replace=False); choice([5, 6, 7, 8], 2, replace=False)
        choice(5, 3, replace=False, p=[0.5, 0, 0.3, 0.15, 0.05])
        """,
        generator="choice([(0, 1), (1, 0), (2, 2)])",
        python="""
        choice("abc"); choice([(0, 1), (1, 0)]); choice(range(9, 0, -2)); choices("abc", k=2)
        choices("abcd", [1, 0, 5, 2], k=2); choices(range(3), cum_weights=[1, 5, 6])
        sample("abcd", 4); sample(range(0, 10, 2), 2)
        """,
    ),
)
def test_selections_have_the_library_s_joint_distribution(cls, call):
    samples = [
        [tuple(np.ravel(draw()).tolist()) for _ in range(2 * SCALAR_DRAWS)]
        for draw in both(cls, call)
    ]
    assert_same_frequencies(*samples)


@pytest.mark.parametrize("cls", LIBRARIES)
@pytest.mark.parametrize("container", [list, np.array])
def test_shuffle_gives_each_order_equally_often(cls, container):
    def shuffled(rng):
        items = container([1, 2, 3, 4])
        assert rng.shuffle(items) is None
        return tuple(items)

    rngs = cls(Stream()), LIBRARIES[cls](0)
    assert_same_frequencies(*[[shuffled(rng) for _ in range(2 * SCALAR_DRAWS)] for rng in rngs])


def test_rows_are_shuffled_whole_and_chosen_as_copies():
    rng = Generator(Stream())
    rows = np.arange(20).reshape(10, 2)
    rng.shuffle(rows)
    assert rows.tolist() != sorted(rows.tolist()) == np.arange(20).reshape(10, 2).tolist()
    assert not np.shares_memory(rng.choice(rows), rows)


def description(value):
    if isinstance(value, np.ndarray):
        return np.ndarray, value.dtype, value.shape
    if isinstance(value, list):
        return [description(item) for item in value]
    return type(value)


@pytest.mark.parametrize(("cls", "call"), SIZED)
def test_each_size_gives_the_library_s_type(cls, call):
    ours, theirs = both(cls, call)
    for size in [None, 0, 1, np.int64(3), (2, 3), [2, 0]]:
        assert description(ours(size)) == description(theirs(size)), size


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        numpy="""
        random(()); normal(size=()); poisson(size=()); binomial(99, 0.5, ()); choice(3, ())
        choice(["a", "bc"], ()); uniform(); uniform(np.float32(0), np.float32(1)); uniform(1, 1)
        uniform(np.zeros(3, np.float32), 1); uniform([[0], [1]], [2, 3, 4]); uniform([0], 1)
        normal(np.array(1.0), np.int64(2)); normal((0, 1), 1, (3, 2)); exponential([1, 2])
        lognormal([0, 1]); laplace([0, 1]); logistic(0, [1, 2]); gumbel([0, 1]); rayleigh([1, 2])
        weibull([0, 2]); pareto([1, 2]); triangular([0, 1], 2, 3); gamma([[1], [2]], [1, 2])
        gamma(2, [1, 2]); beta(1, [1, 2]); poisson(np.float32(3)); poisson([[1, 30]])
        binomial(5.0, 0.5); binomial(np.int8(5), [0.1, 0.2]); binomial([[9], [99]], [0.1, 0.5])
        geometric([0.5]); multinomial(3, [1.0]); dirichlet(np.ones(3, np.float32))
        choice(np.int64(3)); choice(np.array(3)); choice(3, replace=False); choice(["a", "bc"])
        choice(("a", "bc"), 2); choice([0.5, 1]); choice([True, False]); choice([None, {}][:1])
        choice(np.ones(3, np.float32)); choice(np.ones(3, np.int8), 2); choice([], 0)
        choice(9, (2, 3), False); choice(99, 40, False); choice(range(3), 2, False)
        choice(2, None, False, [0.5, 0.5]); choice(2, (1, 2), False, [0.5, 0.5])
        choice(3, p=np.full(3, 1 / 3, np.float32)); permutation(0); permutation(np.int64(3))
        permutation((0.5, 1)); permutation(np.ones((3, 2), np.float32)); permutation(range(3))
        shuffle([])
        """,
        generator="""
        integers(5, dtype=int); integers(5, dtype=np.uint8); integers(5, dtype="int32")
        integers(2, dtype=np.bool_); integers(0, 255, 3, np.uint8, True); integers(0.0, 5.0)
        integers([1, 2]); integers([[0], [1]], [5, 6], dtype=np.int16); integers(5, size=())
        integers(2**63); integers(2**64, dtype=np.uint64); integers(3, 3, endpoint=True)
        integers(np.array(5)); integers(0, size=0); standard_exponential(2, np.float32)
        choice([(0, 1), (2, 3)]); choice(np.ones((4, 2)), 3, False); multinomial([1, 2], [0.5, 0.5])
        """,
        legacy="""
        rand(); rand(2, 3); randn(); randn(2); randint(5); randint(np.int8(5)); randint([2, 3])
        randint(5, dtype=np.int64); randint(5, size=2, dtype=np.uint8); randint(2, dtype=bool)
        """,
        python="""
        random(); uniform(0, 1); uniform(np.float32(0), 1); uniform(np.zeros(2), 1); gauss()
        gauss(np.float64(0), 1); normalvariate(0, 1); lognormvariate(np.float64(0), 1)
        expovariate(2); triangular(0, 2, 1); triangular(1, 1, 1); triangular(1, 1)
        gammavariate(2, 1); betavariate(1, 2); randint(np.int64(0), np.int64(3)); randrange(4)
        getrandbits(0); choice([1, 2]); choice(np.arange(3)); choice(range(3)); choice("ab")
        choices(range(3), k=2); choices([], k=0); choices(np.ones(2), np.ones(2), k=2)
        choices(range(2), [1, 2]); sample([(1, 2), (3, 4)], 2); sample(range(5), 2); sample([], 0)
        """,
    ),
)
def test_results_have_the_library_s_type(cls, call):
    ours, theirs = both(cls, call)
    assert description(ours()) == description(theirs())


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        numpy="""
        random(-1); random(2.0); random((2, 1.5)); uniform(0, inf); uniform(0, [1, nan])
        uniform([0, 0], [1, 1, 1]); normal(0, -1); normal(0, [1, -1]); normal([0, 1], 1, 3)
        normal([[0], [1]], 1, 2); lognormal(0, -1); exponential(-1); laplace(0, -1)
        logistic(0, -1); gumbel(0, -1); rayleigh(-1); weibull(-1); pareto(0); gamma(-1)
        gamma(1, -1); beta(0, 1); beta(1, [1, -1]); triangular(1, 0, 2); triangular(0, 3, 2)
        triangular(1, 1, 1); poisson(-1); poisson(nan); poisson(1e19); poisson([1, -1])
        binomial(-1, 0.5); binomial(3, 1.5); binomial(3, nan); binomial(np.ones(2), 0.5)
        geometric(0); geometric(1.5); dirichlet([1, -1]); dirichlet([[1, 1]]); dirichlet(1)
        multinomial(-1, [1]); multinomial(3, [0.8, 0.8, 0]); multinomial(3, [-0.1, 1])
        multinomial(3, 0.5); multivariate_normal([0, 0], [[1]]); multivariate_normal(0, 1)
        choice(0); choice([]); choice(range(0)); choice(2.5); choice("abc"); choice({1, 2})
        choice(3, 4, False); choice(2, p=[0.5, 0.6]); choice(2, p=[1.5, -0.5]); choice(2, p=[1])
        choice(2, p=[nan, 1]); choice(2, p=[[0.5], [0.5]]); choice(3, 2, False, [1, 0, 0])
        permutation(2.5); shuffle((1, 2)); shuffle(3)
        """,
        generator="""
        uniform(1, 0); uniform([0, 2], 1); integers(0); integers(3, 3); integers([0, 3], 3)
        integers(3, 2, endpoint=True); integers(257, dtype=np.uint8); integers(3, dtype=float)
        integers(-1, 3, dtype=np.uint8); integers(3, dtype=bool); random(dtype=int)
        integers(2**64); standard_normal(dtype=np.float16)
        """,
        legacy="""
        randint(0); randint(3, 3); rand(-1); rand((2, 3)); randn(1.5); choice([[1, 2], [3, 4]])
        dirichlet([0, 1]); multinomial([1, 2], [0.5, 0.5]); multinomial(1, [[0.5, 0.5]])
        """,
        python="""
        randint(3, 2); randint(0, 1.5); randrange(0); randrange(0, 5, 0); randrange(0, 5, -1)
        randrange(5, step=2); choice([]); choice({1, 2}); choices([]); choices([], [])
        choices("ab", [1]); choices("ab", [0, 0]); choices("ab", [1, inf]); choices("ab", 2)
        choices("ab", [1, 1], cum_weights=[1, 2]); sample("ab", 3); sample("ab", -1)
        sample({1, 2}, 1); sample(np.arange(3), 1); shuffle((1, 2)); expovariate(0)
        gammavariate(0, 1); gammavariate(1, 0); betavariate(0, 1); getrandbits(-1); getrandbits(1.0)
        """,
    ),
)
def test_invalid_parameters_raise_the_library_s_exception(cls, call):
    ours, theirs = both(cls, call)
    with pytest.raises(Exception) as expected:
        theirs()
    with pytest.raises(expected.type) as raised:
        ours()
    assert raised.type is expected.type


@pytest.mark.parametrize(
    ("cls", "call"),
    cases(
        generator="integers(2**63, size=2); integers([-(2**62)], [2**62])",
        python="getrandbits(54); shuffle(np.eye(2))",
    ),
)
def test_what_cannot_be_mirrored_is_refused(cls, call):
    ours, _ = both(cls, call)
    with pytest.raises(NotImplementedError):
        ours()


@pytest.mark.parametrize("cls", LIBRARIES)
def test_signatures_start_as_the_library_s_do(cls):
    ours, theirs = cls(Stream()), LIBRARIES[cls](0)
    assert list(vars(ours)) == ["stream"]
    for name, method in inspect.getmembers(ours, inspect.ismethod):
        if name.startswith("_"):
            continue
        try:
            expected = list(inspect.signature(getattr(theirs, name)).parameters.values())
        except ValueError:
            pytest.skip("this version of NumPy has no signatures")
        for i, parameter in enumerate(inspect.signature(method).parameters.values()):
            assert parameter.name == expected[i].name, name
            assert expected[i].default in (parameter.default, parameter.empty), name
