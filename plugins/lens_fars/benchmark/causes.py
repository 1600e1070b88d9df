from lens_fars.benchmark.concept import Concept, Draw, Problem


def _forced_value(draw: Draw) -> Problem:
    a, c, d = draw.number(20), draw.random.randint(1, 4), draw.random.randint(1, 5)
    return draw.names("A", "B") | {"a": a + 5, "c": c, "d": d, "answer": d + c, "foil": None}


CONCEPTS = (
    Concept(
        "causal chain",
        lambda draw: draw.names(answer="C", foil="D"),
        english="$A sets off $B, $B sets off $C, and $D acts alone. The final effect of $A is "
        "$answer.",
        chinese="$A引起$B，$B引起$C，$D与它们无关。$A最终导致的是$answer。",
        french="$A déclenche $B, $B déclenche $C, et $D est isolé. L'effet final de $A est "
        "$answer.",
        python="effect = {'$A': '$B', '$B': '$C', '$D': None}\n"
        "assert effect[effect['$A']] == '$answer'",
        math="$B := f($A), $C := g($B), $D := u ⟹ g(f($A)) = $answer.",
        steps="Step 1: ignore $D\nStep 2: $A triggers $B\nStep 3: $B triggers $C\n"
        "Result: $A ends in $answer",
    ),
    Concept(
        "confounding",
        lambda draw: draw.names(answer="A", foil="D"),
        english="$A drives both $B and $C, and $D acts alone. So $B and $C move together because "
        "of $answer.",
        chinese="$A同时影响$B和$C，$D与它们无关。$B和$C一起变化是因为$answer。",
        french="$A agit sur $B et sur $C, et $D est isolé. Si $B et $C varient ensemble, c'est à "
        "cause de $answer.",
        python="cause = {'$B': '$A', '$C': '$A', '$D': None}\n"
        "assert cause['$B'] == cause['$C'] == '$answer'",
        math="$B := f($A), $C := g($A), $D := u ⟹ $B ⊥ $C | $answer.",
        steps="Step 1: ignore $D\nStep 2: $A drives $B\nStep 3: $A drives $C\n"
        "Result: $B tracks $C because of $answer",
    ),
    Concept(
        "intervention",
        _forced_value,
        english="$B is normally $a, and $C is always $c more than $B. If we force $B to be $d, $C "
        "becomes $answer.",
        chinese="$B本来是$a，$C总比$B多$c。强行把$B设为$d，$C就变成$answer。",
        french="$B vaut d'ordinaire $a, et $C dépasse toujours $B de $c. Si l'on force $B à $d, $C "
        "devient $answer.",
        python="def $C($B=$a):\n    return $B + $c\nassert $C($B=$d) == $answer",
        math="$B := $a, $C := $B + $c, do($B = $d) ⟹ $C = $answer.",
        steps="Step 1: $B is $a and $C follows $B plus $c\nStep 2: force $B to $d\nStep 3: read "
        "$C\nResult: $answer",
    ),
)
