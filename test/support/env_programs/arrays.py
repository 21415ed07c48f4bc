"""Subjects whose state is in arrays."""

from support.env_programs.grammar import rules
from support.env_programs.subjects import Subject

VIEWS = Subject(
    rules(
        ints="self.row[1:5]; self.row[:4]",
        npint="self.row[$slot]",
        statement="""
            self.row[1:] = self.row[:-1]
            self.row[0] = $int % 100

            self.row[:-2] += self.row[2:]

            self.row[:] = self.row[::-1]

            @v = self.row[1::2]
            self.row[3] = $int % 100
            @v += $digit
            n = int(@v[1] % 101)

            @v = self.row[:4]
            @v = @v + 1
            @v[$index] = 9
            self.ints[:] = @v

            @v = self.row.reshape(2, 3)
            @v[$int % 2] *= 3
            @v.T[$int % 3, 0] = $int % 100

            @v, @w = self.row.copy(), self.row[[0, 1]]
            self.row[$index] += 5
            @w[0] = 1
            n = int((self.row != @v).argmax())

            @v = np.asarray(self.row, dtype=$int_type)
            @v[$index] = $int % 100

            self.row[0], self.row[$index] = self.row[$index], self.row[0]

            @v = self.row[2:] if $bool else self.ints
            @v[$index] += 3
        """,
    ),
    reset="self.row = np.arange(6, dtype=$int_type) * 20",
    shown="whole(self.row)",
)

ALIASES = Subject(
    rules(
        floats="self.here; self.before; self.here - self.before",
        statement="""
            self.here += $clipped / 8

            self.here = self.here + $clipped / 8

            self.here[$index] = $bounded

            self.before = self.here.copy()

            self.before = self.here

            self.here, self.before = self.before, self.here

            self.before = self.here if $bool else self.here.copy()

            @v = self.here if $bool else self.before
            @v[$index] += 1

            @v = self.here
            if $bool:
                @v = @v * 0.5
            @v -= 0.25

            @v = {"of": self.before}
            np.clip(@v["of"], -1, 1, out=@v["of"])
        """,
    ),
    init="self.start = np.array([1.0, -1.0, 0.5, 0.0])",
    reset="""
        self.here = self.start.copy() if $digit > 1 else self.start
        self.before = np.zeros(4) if $digit > 2 else self.here
    """,
    shown="bits(self.here), bits(self.before)",
)

BOARD = Subject(
    rules(
        npint="self.board[$index, $index]; self.board[$index][$index]; np.argmax(self.board)",
        ints="self.board[$index]; self.board[:, $index]; self.board.max(axis=0); self.board[$slot]",
        mask="(self.board > $digit).any(axis=1)",
        bool="($int % 4, $int % 4) in WALLS; self.board[$index, $index] == 0",
        statement="""
            self.board[$index, $index] = $int % 100

            self.board[$index][$index] += 50

            self.board[$index] = $ints

            self.board[:, $index] += 1

            self.board[self.board > $int % 100] = $digit

            self.board[1:3, :2] = self.board[:2, 1:3]

            self.board = self.board.T.copy()

            self.board = np.roll(self.board, $signed, axis=$digit % 2)

            @v = self.board[$index]
            self.board[$index, $index] = $int % 100
            @v += 1

            self.board[0], self.board[$index] = self.board[$index], self.board[0]

            @r, @c = $int % 6 - 1, $int % 6 - 1
            if 0 <= @r < 4 and 0 <= @c < 4 and self.board[@r, @c] < 50:
                self.board[@r, @c] += 9
        """,
    ),
    module="WALLS = {(0, 1), (2, 2), (3, 0), (1, 3)}",
    reset="self.board = np.arange(16, dtype=$int_type).reshape(4, 4)",
    shown="whole(self.board)",
)

TABLES = Subject(
    rules(
        int="COSTS[$int % 3]; COSTS.get($int % 5, -1); MOVES[$index][$int % 2]",
        float="PRICES[$int % 40 - 20]; PRICES[self.t]; RATES[NAMES[$int % 2]]",
        floats="PRICES[self.t : self.t + 4]; PRICES[$ints % 30]",
        bool="$int % 6 in COSTS; ($int % 3 - 1, 0) in MOVES",
        statement="""
            @k = $int % 25 + 4
            self.floats[:] = PRICES[@k - 4 : @k]

            @r, @c = MOVES[$index]
            n += @r * 3 - @c

            try:
                n += COSTS[$int % 5]
            except KeyError:
                $block

            try:
                x = PRICES[$int % 90 - 45]
            except (KeyError, IndexError):
                flag = not flag

            for @k, @v in COSTS.items():
                if $int % 3 == @k:
                    n -= @v
        """,
    ),
    module="""
        PRICES = (np.arange(32) * 7 % 11 / 3 - 1).astype($float_type)
        COSTS, RATES, NAMES = {0: 5, 1: -2, 2: 9}, {"low": 0.1, "high": 1.7}, ["low", "high"]
        MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]
    """,
)

SUBJECTS = [VIEWS, ALIASES, BOARD, TABLES]
