"""The templates that every program may use, by the kind of thing that they make.

In a template, `$kind` is filled with another of that kind, and `@name` is a new local variable.
`$block` is some statements, and `$body` is those of a loop, which may use `@i` and leave the loop.

A compiler has to give every kind bit for bit, except `smooth`, whose last bits may differ. So a
`smooth` goes only into `self.smooth`, which nothing but the observation reads. Python's ints and
all floats are cut down whenever they are stored. NumPy's ints are left to wrap around.
"""

import textwrap

Rules = dict[str, list[str]]


def rules(**texts: str) -> Rules:
    """Templates by kind. Blank lines part statements, and semicolons or lines part the others."""
    parsed = {}
    for kind, text in texts.items():
        text = textwrap.dedent(text).strip()
        if kind in ("statement", "exit", "failure"):
            parsed[kind] = text.split("\n\n")
        else:
            parsed[kind] = [each.strip() for each in text.replace("\n", ";").split(";")]
    return parsed


LITERALS = rules(
    digit="1; 2; 3; 4; 5; 7",
    signed="-7; -3; -2; -1; 2; 3; 5",
    fraction="0.1; 0.25; 0.3; 0.5; 0.7; 1.5; 2.0; -0.3; -1.25",
    slot="0; 1; 2; 3; -1; -2",
    compare="<; <=; >; >=; ==; !=",
    order="<; <=; >; >=",
    arithmetic="+; -; *",
    bitwise="&; |; ^",
    int_type="np.int8; np.uint8; np.int16; np.int32; np.int64",
    float_type="np.float32; np.float64",
)

# These hold an expression to some range, and do not count towards its depth.
RANGES = rules(
    index="$int % 4; $int % 8 - 4; $npint % 4; $slot",
    nonzero="$signed; $int % 5 + 1; -1 - $int % 3",
    divisor="$fraction; abs($float) + 0.5; $nonzero",
    stored_int="$int % 1009; $int % 201 - 100; max(-50, min(50, $int))",
    bounded="min(max($float, -4.0), 4.0); np.clip($float, -4, 4); $float % 4.0; $float % -3",
    clipped="np.clip($floats, -4, 4); $floats % 3; np.minimum(np.maximum($floats, -2.5), 4)",
    number="$int % 19; $bounded; $bounded; $bool; $npint % 11",
    rare="(self.count + $int) % 53 == 17; self.t > 6 and (self.count + $int) % 23 == 5",
)

EXPRESSIONS = rules(
    int="""
        n; n; n; self.count; self.count; self.t; $signed
        $int + $int; $int - $int; $int * $signed; n * ($int % 31); -$int; ~$int; abs($int)
        $int // $nonzero; $int % $nonzero; divmod($int, $nonzero)[$int % 2]
        ($int % 7 - 3) ** 3; 2 ** ($int % 6); $int $bitwise $int; $int << $int % 4; $int >> $digit
        int($float); int($float * 10); round($float); round($int / 2); round($float * 4)
        math.floor($float); math.ceil($float); math.trunc($float); round(3 * math.sin($int % 50))
        min($int, $int); max($int, $int, $signed); $int if $bool else $int
        $int or $int; $int and $int; int($bool); bool($bool) + bool($bool); int($bool + $bool)
        int($npint % 101); int($ints.sum() % 101); ($npint % 11).item(); int(np.sign($float))
        int(np.argmax($floats)); int($ints.argmin()); int(np.count_nonzero($mask))
        sum(k * $int for k in range(3)); sum(1 for k in (n, self.count, 3) if k > $int)
        [$int, $int, $signed, $int][$index]; sorted([$int, $int, $int])[1]
    """,
    npint="""
        self.small; self.ints[$slot]; $int_type($digit)
        self.ints[$index]; $ints[$index]; $int_type($int % 100); np.int64($int)
        $npint $arithmetic $npint; $npint $arithmetic ($int % 100); $npint * 37; $digit - $npint
        $npint // $digit; $npint % $digit; $npint // $npint; $npint % $npint; $npint ** 2
        -$npint; ~$npint; abs($npint); $npint $bitwise $npint; $npint << $digit; $npint >> 1
        $npint + $bool; $npint.astype($int_type); $npint if $bool else $npint; max($npint, $npint)
        np.minimum($npint, $npint); np.clip($npint, 2, 90); np.sign($npint)
        $ints.max(); np.min($ints); $mask.sum(); np.sum($ints.astype(np.int8)); $ints @ $ints
        np.argmax($ints); np.argmin($floats); np.argmax($mask); np.dot($ints, $ints)
    """,
    float="""
        x; x; x; self.level; self.floats[$slot]; $fraction
        $float + $float; $float - $float; $float * $fraction; x * $bounded; -$float; abs($float)
        $float / $divisor; $float // $divisor; $float % $divisor; $int / $nonzero
        $float + $int % 9; $float * $bool; $npint % 13 * $fraction; $float + $npint % 7
        $npint % 50 / $digit; float($float); $float_type($float); np.float32($int % 99) / 7
        math.sqrt(abs($float)); np.sqrt(np.abs($float)); math.fabs($float)
        np.floor($float); np.ceil($float); np.round($float); np.sign($float); np.square($bounded)
        min($float, $float); max($float, $fraction); np.maximum($float, $float)
        $float if $bool else $float; $float or $fraction; float(np.where($bool, $float, $float))
        self.floats[$index]; $floats[$index]; $floats.max(); np.min($floats)
    """,
    bool="""
        flag; self.t % 2 == 0; n > $signed; x < $fraction
        $int $compare $int; $int % $digit == 0; $float $order $float; $npint $compare $npint
        $npint $order $int; $float $compare $int; $number $compare $number
        $float_type($fraction) $compare $fraction; $signed < $int <= 40; -1 < $float < $float
        $bool and $bool; $bool or $bool; not $bool; not $int; $bool $bitwise $bool; $bool != $bool
        bool($float); $mask.any(); np.all($mask); $mask[$index]; np.logical_not($bool)
        $int % 9 in (1, 4, 6); $int % 7 not in {0, 2, 3}; $npint % 5 in [0, 3]
        any(k > $int for k in (n, 3)); all([$bool, $bool]); np.array_equal($mask, $mask)
    """,
    ints="""
        self.ints; self.ints; self.ints; np.arange(4); np.array([100, 3, 77, 120], dtype=$int_type)
        $ints $arithmetic $ints; $ints $arithmetic $npint; $ints * 29; $ints + $int % 100
        $ints // $digit; $ints % $digit; $ints // $ints; $ints $bitwise $ints; $ints >> 1
        -$ints; ~$ints; np.abs($ints); $ints ** 2; $ints + $mask; $ints.astype($int_type)
        $mask.astype($int_type); ($clipped * 9).astype(np.int32); np.rint($clipped).astype(int)
        np.array([$int, $int, $bool, n]); np.full(4, $npint); np.clip($ints, 1, 60)
        np.where($mask, $ints, $ints); np.maximum($ints, $ints); np.cumsum($mask)
        np.cumsum($ints.astype(np.int16)); np.sort($ints); np.argsort($ints, kind="stable")
        np.roll($ints, $signed); np.roll($ints, $int); $ints[::-1]; $ints[$ints % 4]
        np.concatenate([$ints[2:], $ints[:2]])
    """,
    floats="""
        self.floats; self.floats; np.array([0.1, -1.5, 2.5, 0.5], dtype=$float_type)
        $floats + $floats; $floats - $float; $floats * $fraction; $clipped * $clipped
        $floats / $divisor; $floats // $divisor; $floats % $divisor; $floats * $mask
        $ints % 9 * $fraction; $floats + $ints % 5; $ints % 20 / 3; $floats.astype($float_type)
        -$floats; np.abs($floats); np.sqrt(np.abs($floats)); np.floor($floats); np.round($floats)
        np.array([$float, $int % 9, $float, x]); np.array([x, n, $bool, $float], dtype=np.float32)
        np.where($mask, $floats, $fraction); np.minimum($floats, $float); np.sort($floats)
        np.roll($floats, $signed); np.concatenate([$floats[1:], [$float]]); $floats[[3, 0, 0, 1]]
    """,
    mask="""
        self.ints % 2 == 0; self.floats > $fraction
        $ints $compare $ints; $ints $order $int; $floats $order $floats; $floats $order $float
        $mask $bitwise $mask; ~$mask; $mask + $mask; $mask * $mask; $ints.astype(bool)
        np.logical_or($mask, $bool)
    """,
    smooth="""
        math.sin($bounded); math.cos($int % 50); math.exp($bounded); math.tanh($float)
        math.log(abs($float) + 2); math.atan2($float, abs($float) + 1); math.hypot($float, $float)
        np.sin($bounded); np.exp($bounded); np.log1p(abs($float)); np.arctan($float)
        np.tanh($floats)[$index]; np.cos($clipped).max(); $bounded ** 2; (abs($float) + 1) ** 0.3
        2.0 ** ($int % 7 - 3); np.abs($floats).sum(); np.mean(np.abs($floats)); np.mean($ints % 50)
        np.linalg.norm($floats); np.dot(np.abs($floats), np.abs($floats)); $mask.mean()
        np.cumsum(np.abs($floats))[$index]; sum([abs($float), abs($float), 0.1])
    """,
)

STATEMENTS = rules(
    statement="""
        n = $stored_int

        n += $int % 7

        x = $bounded

        x *= $bounded / 4

        flag = $bool

        self.count = $stored_int

        self.count, n = n, $stored_int

        self.level = $bounded

        self.small += $digit * 17

        self.small = $npint.astype(self.small.dtype)

        self.ints[$index] = $int % 100

        self.ints[$index] = abs($bounded) * 20

        self.ints[$index] += $digit * 17

        self.ints *= $digit

        self.ints += $ints

        self.ints[:] = $ints

        self.ints[$mask] = $int % 100

        self.ints[$ints % 4] += 1

        self.floats[$index] = $number

        self.floats[:] = $clipped

        self.floats = $clipped

        self.floats[$mask] *= -0.5

        self.smooth[$int % 2] = $smooth

        self.smooth[2] = 0.5 * self.smooth[2] + abs($smooth)

        reward += $number

        reward = $number

        if $bool:
            $block

        if $bool:
            $block
        else:
            $block

        if $bool:
            $block
        elif $int % 3:
            $block
        else:
            $block

        if $bool:
            @v = $number
        else:
            @v = $number
        x = ((@v + @v) * $fraction + @v // 2) % 5

        for @i in range($digit % 3 + 1):
            $body

        for @i in range($int % 4):
            $body

        for @i in range(3):
            if $int % 4 == @i:
                break
            $body
        else:
            $block

        for @i, @v in enumerate($floats):
            if @v < $float:
                continue
            n += @i

        for @v, @w in zip($ints, $mask):
            n += int(@v % 5) if @w else -1

        @i = $int % 4
        while @i > 0 and $bool:
            @i -= 1
            $body

        @v = abs($int) % 40
        while @v > 1:
            @v //= 2
            n += 1

        try:
            n += 1
            n = $int // ($int % 3) % 101
            self.count += 1
        except ZeroDivisionError:
            $block

        try:
            x = min((abs($float) + 1) / ($int % 3), 4.5)
        except ZeroDivisionError:
            x = $fraction

        try:
            self.ints[$int % 13 - 6] += 1
        except IndexError:
            n -= 1
        else:
            $block

        def @f(value, scale=$signed):
            if value > n:
                return value - n
            return value * scale
        n = $stored_int
        self.count = (@f($int) + @f($int, scale=2)) % 1009

        @v = [k * $signed + $int for k in range(4)]
        n = (@v[$index] + max(@v)) % 101

        assert $int % 1009 != 1008 or self.t < 15, "out of range"
    """,
    probe="""
        self.note($int); self.note($float); self.note($float, $bool); self.note($npint % 101)
        self.note($floats[$slot]); self.note($ints[$slot] % 101); self.smooth[$digit % 2] = $smooth
    """,
    exit="""
        if $bool and $int % 3 == 0:
            return self.observe(), $number, $int % 5 == 0, False, {"n": n}
    """,
    failure="""
        assert not ($rare)

        if $rare:
            raise ValueError("a bad state")

        n = 100 // ((self.count + $int) % 61)

        n += [1, 2, 3][3 if $rare else -3]

        self.ints[-5 if $rare else -4] = 1

        x = math.sqrt((self.count + $int) % 71 - 1) / 3

        n += int(np.int8(1) + ($int % 130))

        n += {0: 1, 1: 2}[2 if $rare else 0]
    """,
)
