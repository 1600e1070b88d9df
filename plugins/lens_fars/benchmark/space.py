from lens_fars.benchmark.concept import Concept, Draw, Problem


def _walk(draw: Draw) -> Problem:
    b, c = draw.number(12), draw.number(12)
    a = c + draw.digit()
    return {"a": a, "b": b, "c": c, "answer": a - c}


def _quarter_turn(draw: Draw) -> Problem:
    a, b = draw.digit(), draw.number(9)
    return {"a": a, "b": b, "answer": int((complex(a, b) * 1j).imag), "foil": b if b < 10 else None}


CONCEPTS = (
    Concept(
        "direction composition",
        _walk,
        english="Walk $a blocks east, $b north and $c west. Your distance east of home is $answer.",
        chinese="向东走$a步，向北走$b步，再向西走$c步。此时在起点以东的步数是$answer。",
        french="On fait $a pas vers l'est, $b vers le nord et $c vers l'ouest. L'écart vers l'est "
        "est de $answer.",
        python="moves = [($a, 0), (0, $b), (-$c, 0)]\nassert sum(x for x, y in moves) == $answer",
        math="(x, y) = ($a, 0) + (0, $b) + (−$c, 0) ⟹ x = $answer.",
        steps="Step 1: go $a east\nStep 2: go $b north\nStep 3: go $c west\nResult: east by "
        "$answer",
    ),
    Concept(
        "containment",
        lambda draw: draw.names(answer="C", foil="D"),
        english="Box $A is inside $B, $B is inside $C, and $D stands apart. The outermost box "
        "around $A is $answer.",
        chinese="$A在$B里面，$B在$C里面，$D在旁边。装着$A的最外层盒子是$answer。",
        french="La boîte $A est dans $B, $B est dans $C, et $D est à côté. La boîte la plus "
        "extérieure autour de $A est $answer.",
        python="$A = 'box'\n$B = [$A]\n$C = [$B]\n$D = [[]]\nassert [[$A]] == $answer",
        math="$A ⊊ $B, $B ⊊ $C, $C ∩ $D = ∅ ⟹ $A ∪ $B ⊊ $answer.",
        steps="Step 1: put $A in $B\nStep 2: put $B in $C\nStep 3: set $D apart\n"
        "Result: $A is deep inside $answer",
    ),
    Concept(
        "rotation",
        _quarter_turn,
        english="Swing the point ($a, $b) a quarter turn anticlockwise about the origin. Its "
        "height is now $answer.",
        chinese="把点($a, $b)绕原点逆时针转九十度，它的纵坐标变成$answer。",
        french="Le point ($a, $b) fait un quart de tour direct autour de l'origine. Son ordonnée "
        "devient $answer.",
        python="point = complex($a, $b) * 1j\nassert point.imag == $answer",
        math="(x, y) = R(90°)·($a, $b) ⟹ y = $answer.",
        steps="Step 1: mark ($a, $b)\nStep 2: turn the plane 90 degrees left\nStep 3: read y\n"
        "Result: $answer",
    ),
)
