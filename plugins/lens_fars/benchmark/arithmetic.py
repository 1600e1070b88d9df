import math

from lens_fars.benchmark.concept import Concept, Draw, Problem


def _evaluation(draw: Draw) -> Problem:
    a, b, c = draw.number(9), draw.number(9), draw.digit()
    d = (a + b) * c - draw.digit()
    return {"a": a, "b": b, "c": c, "d": d, "answer": (a + b) * c - d}


def _remainder(draw: Draw) -> Problem:
    b = draw.digit() + 1
    a = b + draw.number(60)
    return {"a": a, "b": b, "answer": a % b}


def _proportion(draw: Draw) -> Problem:
    each, (b, price) = draw.number(12), draw.random.sample(range(2, 10), 2)
    a, c = each * b, each * price
    return {"a": a, "b": b, "c": c, "answer": b * c // a, "foil": b}


def _common_divisor(draw: Draw) -> Problem:
    factor = draw.digit()
    a, b = factor * draw.number(11), factor * draw.number(11)
    return {"a": a, "b": b, "answer": math.gcd(a, b)}


CONCEPTS = (
    Concept(
        "multi-step evaluation",
        _evaluation,
        english="Add $a and $b, multiply the total by $c, and take away $d. You end up with "
        "$answer.",
        chinese="把$a和$b相加，再乘以$c，最后减去$d，得到$answer。",
        french="On ajoute $a à $b, on multiplie par $c, puis on retire $d. On obtient $answer.",
        python="x = $a + $b\nx *= $c\nx -= $d\nassert x == $answer",
        math="x = ($a + $b) × $c − $d ⟹ x = $answer.",
        steps="Step 1: add $a and $b\nStep 2: times $c\nStep 3: minus $d\nResult: $answer",
    ),
    Concept(
        "remainder",
        _remainder,
        english="When $a eggs are packed in full boxes of $b, the number left loose is $answer.",
        chinese="$a个鸡蛋，每$b个装一盒，剩下的个数是$answer。",
        french="On range $a œufs par boîtes pleines de $b. Le nombre d'œufs sans boîte est "
        "$answer.",
        python="x = $a\nwhile x >= $b:\n    x -= $b\nassert x == $answer",
        math="$a = $b·q + x, q ∈ ℕ, 0 ≤ x < $b ⟹ x = $answer.",
        steps="Step 1: start at $a\nStep 2: take off $b while you can\nResult: $answer",
    ),
    Concept(
        "proportion",
        _proportion,
        english="If $a nails cost $b coins, then the price in coins of $c nails is $answer.",
        chinese="$a个钉子卖$b元，那么$c个钉子的价钱是$answer元。",
        french="Si $a clous coûtent $b euros, le prix en euros de $c clous est $answer.",
        python="cost, count = $b, $a\nx = cost * $c / count\nassert x == $answer",
        math="$b / $a = x / $c ⟹ x = $answer.",
        steps="Step 1: $a items cost $b\nStep 2: scale the cost to $c items\nResult: $answer",
    ),
    Concept(
        "greatest common divisor",
        _common_divisor,
        english="The largest number that goes evenly into both $a and $b is $answer.",
        chinese="能同时整除$a和$b的数里，最大的是$answer。",
        french="Le plus grand nombre qui divise à la fois $a et $b est $answer.",
        python="x, y = $a, $b\nwhile y:\n    x, y = y, x % y\nassert x == $answer",
        math="x = max{n : n | $a, n | $b} ⟹ x = $answer.",
        steps="Step 1: list the factors of $a and of $b\nStep 2: take the top one in both\n"
        "Result: $answer",
    ),
)
