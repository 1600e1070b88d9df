from lens_fars.benchmark.concept import Concept, Draw, Problem


def _two_sets(draw: Draw, answer_is_shared: bool) -> Problem:
    """{a, b, c} and {d, e, f}. The answer alone is in both, or alone is only in the first."""
    answer, foil, other = draw.random.sample(range(10), 3)
    large = 8 + draw.number(30)
    first = [answer, foil, large]
    second = [answer, other, large + draw.digit()] if answer_is_shared else [foil, other, large]
    members = [*draw.random.sample(first, 3), *draw.random.sample(second, 3)]
    [found] = set(first) & set(second) if answer_is_shared else set(first) - set(second)
    return dict(zip("abcdef", members, strict=True)) | {"answer": found, "foil": foil}


def _composition(draw: Draw) -> Problem:
    a, c = draw.digit() + 2, draw.number(12) + 1
    b = a * c - draw.digit()
    return {"a": a, "b": b, "c": c, "answer": a * c - b}


CONCEPTS = (
    Concept(
        "transitive ordering",
        lambda draw: draw.names(answer="A", foil="C"),
        english="$B is taller than $C, and $A is taller than $B. The tallest of them is $answer.",
        chinese="$B比$C高，$A比$B高。三人中最高的是$answer。",
        french="$B est plus grand que $C, et $A est plus grand que $B. Le plus grand est $answer.",
        python="$C = 0\n$B = $C + 1\n$A = $B + 1\nassert max($B, $C, $A) == $answer",
        math="$B > $C, $A > $B ⟹ max($B, $C, $A) = $answer.",
        steps="Step 1: rank $B above $C\nStep 2: rank $A above $B\nStep 3: take the top\n"
        "Result: $answer",
    ),
    Concept(
        "set intersection",
        lambda draw: _two_sets(draw, answer_is_shared=True),
        english="One bag holds $a, $b and $c, and another $d, $e and $f. The one in both is "
        "$answer.",
        chinese="甲袋里有$a、$b、$c，乙袋里有$d、$e、$f。两袋都有的是$answer。",
        french="Un sac contient $a, $b et $c, un autre $d, $e et $f. Dans les deux, on trouve "
        "$answer.",
        python="[x] = {$a, $b, $c} & {$d, $e, $f}\nassert x == $answer",
        math="x ∈ {$a, $b, $c} ∩ {$d, $e, $f} ⟹ x = $answer.",
        steps="Step 1: list $a, $b, $c\nStep 2: keep any that is among $d, $e, $f\nResult: $answer",
    ),
    Concept(
        "set difference",
        lambda draw: _two_sets(draw, answer_is_shared=False),
        english="One bag holds $a, $b and $c, and another $d, $e and $f. The one in the first "
        "alone is $answer.",
        chinese="甲袋里有$a、$b、$c，乙袋里有$d、$e、$f。只有甲袋有的是$answer。",
        french="Un sac contient $a, $b et $c, un autre $d, $e et $f. Seul le premier contient "
        "$answer.",
        python="[x] = {$a, $b, $c} - {$d, $e, $f}\nassert x == $answer",
        math="x ∈ {$a, $b, $c} \\ {$d, $e, $f} ⟹ x = $answer.",
        steps="Step 1: list $a, $b, $c\nStep 2: drop any that is among $d, $e, $f\nResult: $answer",
    ),
    Concept(
        "function composition",
        _composition,
        english="One machine multiplies by $a and feeds another, which subtracts $b. Put in $c, "
        "and out comes $answer.",
        chinese="第一台机器乘以$a，结果交给第二台，它减去$b。输入$c，输出是$answer。",
        french="Une machine multiplie par $a et en alimente une autre, qui retire $b. Avec $c en "
        "entrée, il sort $answer.",
        python="f = lambda x: x * $a\ng = lambda x: x - $b\nassert g(f($c)) == $answer",
        math="f(x) = $a·x, g(x) = x − $b ⟹ (g ∘ f)($c) = $answer.",
        steps="Step 1: let f be times $a\nStep 2: let g be minus $b\nStep 3: apply g to f of $c\n"
        "Result: $answer",
    ),
)
