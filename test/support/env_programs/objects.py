"""Subjects whose state is in Python's own containers and objects."""

from support.env_programs.grammar import rules
from support.env_programs.subjects import Subject

LISTS = Subject(
    rules(
        int="self.cells[$int % 2][$index]; sum(self.cells[0]); self.cells[1].count($digit)",
        ints="np.array(self.cells[$int % 2]); np.array(self.cells[0])",
        bool="$int % 5 in self.cells[0]; self.cells[0] == self.cells[1]",
        statement="""
            self.cells[$int % 2][$index] = $stored_int

            self.cells[0] = self.cells[1][:]

            self.cells[1] = self.cells[0]

            self.cells[0].reverse()

            self.cells[1] = [(k + n) % 50 for k in self.cells[0]]

            @v = self.cells[0] if $bool else self.cells[1]
            @v[$index] -= 1

            @v = list(self.cells)
            @v[1][$index] = $stored_int
            @v[0] = [0] * 4

            for @v in self.cells:
                @v[$slot] += 1

            n = self.cells[0].index(max(self.cells[0]))
        """,
    ),
    reset="self.cells = [[1, 2, 3, 4] for _ in range(2)] if $digit > 2 else [[0] * 4] * 2",
    shown="whole(self.cells)",
)

OBJECTS = Subject(
    rules(
        int="self.left.room; self.right.amount; self.left.fill($int % 9 - 4)",
        float="self.left.share; self.right.share",
        statement="""
            n += self.left.fill($int % 15 - 7)

            self.right.room = $int % 9

            @v = self.left if $bool else self.right
            @v.fill($int % 9 - 4)

            for @v in (self.left, self.right):
                @v.amount = (@v.amount + $int) % 9

            self.left, self.right = self.right, self.left

            self.right = Tank($int % 9)

            flag = $bool and self.right.fill($signed) > 0
        """,
    ),
    module="""
        class Tank:
            size = 12

            def __init__(self, amount):
                self.amount = amount

            @property
            def share(self):
                return self.amount / self.size

            @property
            def room(self):
                return self.size - self.amount

            @room.setter
            def room(self, value):
                self.amount = self.size - value

            def fill(self, amount):
                if amount > self.room:
                    return 0
                before, self.amount = self.amount, max(0, self.amount + amount)
                return self.amount - before
    """,
    reset="""
        self.left = Tank($digit)
        self.right = Tank(6) if $digit > 1 else self.left
    """,
    shown="[self.left.amount, self.right.amount]",
)

MODES = Subject(
    rules(
        int='self.phase.value; {"idle": 1, "busy": 4, "off": -2}[self.mode]; self.target or 3',
        bool="""
            self.mode == "busy"; self.mode in ("idle", "off"); self.phase is Phase.RED
            self.phase != Phase.GREEN; self.target is None
            self.target is not None and self.target > $int
        """,
        statement="""
            self.mode = "busy" if $bool else "idle"

            self.mode = ("idle", "busy", "off")[$int % 3]

            self.phase = Phase($int % 3)

            self.phase = Phase.AMBER if $bool else Phase.GREEN

            self.target = $int % 9 if $bool else None

            if self.target is None:
                self.target = $stored_int
            elif $bool:
                n, self.target = self.target, None
        """,
    ),
    module="""
        class Phase(enum.Enum):
            RED = 0
            AMBER = 1
            GREEN = 2
    """,
    reset='self.mode, self.phase, self.target = "idle", Phase.RED, None',
    shown="""
        [self.mode == "idle", self.mode == "off", self.phase.value],
        [-999 if self.target is None else self.target]
    """,
)

RECORDS = Subject(
    rules(
        int='self.place[0]; self.place[$int % 2]; self.stock["wood"]; sum(self.stock.values())',
        bool="self.place == (1, 2); self.place < ($int % 4, $int % 4)",
        statement="""
            self.place = ($int % 4, $int % 4)

            @r, @c = self.place
            self.place = (@c, (@r + $int) % 4)

            self.stock["wood" if $bool else "ore"] += $int % 5

            self.stock = {key: (value + $int) % 50 for key, value in self.stock.items()}

            @v = self.stock if $bool else dict(self.stock)
            @v["ore"] = $stored_int

            self.stock.update(wood=$stored_int)
        """,
    ),
    reset='self.place, self.stock = (0, $digit % 4), {"wood": $digit, "ore": 0}',
    shown='list(self.place), [self.stock["wood"] % 1009, self.stock["ore"] % 1009]',
)

QUEUES = Subject(
    rules(
        int="self.orders[0]; self.orders[$index]; sum(self.orders); len(self.log)",
        float="self.recent[-1]; self.recent[$index]; max(self.recent)",
        floats="np.array(self.recent)",
        statement="""
            self.recent.append(float($bounded))

            self.recent.appendleft($bounded)

            n = self.orders.pop(0)
            self.orders.append($stored_int)

            self.orders.insert(0, $stored_int)
            n = self.orders.pop()

            self.orders = self.orders[1:] + [$stored_int]

            @v = self.orders
            @v += [$stored_int]
            del self.orders[0]

            self.log.append({"t": self.t, "value": $float})

            self.log.append(f"n is {n} at {self.t}")
        """,
    ),
    reset="self.recent, self.orders, self.log = deque([0.0] * 4, maxlen=4), [0, 1, 2, 3], []",
    shown="bits(list(self.recent)), whole(self.orders)",
)

CHANGING_TYPES = Subject(
    rules(
        int="int(self.mixed * 3)",
        float="self.mixed * $fraction; self.mixed / 3; float(self.mixed + self.mixed)",
        bool="self.mixed > $fraction; bool(self.mixed)",
        statement="""
            self.mixed = $number

            self.mixed = $number if $bool else $number

            self.mixed = $number or $number

            self.mixed = min($number, $number)

            self.mixed = (self.mixed * 50 + $number) % 7
        """,
    ),
    reset="self.mixed = 0",
    shown="bits([self.mixed])",
)

MEMORY = Subject(
    rules(
        int="self.episodes; self.best",
        ints="self.visits",
        statement="""
            self.best = max(self.best, $stored_int)

            self.visits[$index] += 1

            self.best = (self.best + $int) % 1009
        """,
    ),
    init="self.episodes, self.best, self.visits = 0, -5, np.zeros(4, dtype=$int_type)",
    reset="""
        self.episodes += 1
        self.count = (self.best + self.episodes) % 101
    """,
    shown="[self.episodes, self.best], whole(self.visits)",
)

SUBJECTS = [LISTS, OBJECTS, MODES, RECORDS, QUEUES, CHANGING_TYPES, MEMORY]
