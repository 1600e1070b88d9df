from lens_fars.benchmark.concept import Concept

EVERY_CASE = "from itertools import product\nfor $A, $B, $C, $D in product([0, 1], repeat=4):\n"

CONCEPTS = (
    Concept(
        "syllogism",
        lambda draw: draw.names(answer="C", foil="D"),
        english="All $A are $B, no $B are $C, and some $A are $D. So no $A are $answer.",
        chinese="所有$A都是$B，没有$B是$C，有些$A是$D。所以没有$A是$answer。",
        french="Tous les $A sont des $B, aucun $B n'est un $C, et certains $A sont des $D. Donc "
        "aucun $A n'est un $answer.",
        python="$B, $C, $D = {1, 2}, {3}, {1}\n$A = $B.copy()\nassert $A.isdisjoint($answer)",
        math="∀x ($A(x) → $B(x)), ¬∃x ($B(x) ∧ $C(x)), ∃x ($A(x) ∧ $D(x)) ⟹ "
        "∀x ($A(x) → ¬$answer(x)).",
        steps="Step 1: all $A are $B\nStep 2: no $B is $C\nStep 3: some $A is $D\n"
        "Result: no $A is $answer",
    ),
    Concept(
        "modus ponens",
        lambda draw: draw.names(answer="B", foil="D"),
        english="If $A then $B, and if $C then $D. We know that $A holds. So we conclude $answer.",
        chinese="如果$A则$B，如果$C则$D。已知$A成立。所以可以推出$answer。",
        french="Si $A alors $B, et si $C alors $D. On sait que $A est vrai. On en déduit $answer.",
        python=EVERY_CASE + "    if $A <= $B and $C <= $D and $A:\n        assert $answer",
        math="$A → $B, $C → $D, $A ⟹ $answer.",
        steps="Step 1: $A implies $B\nStep 2: $C implies $D\nStep 3: $A is true\nResult: $answer",
    ),
    Concept(
        "contrapositive",
        lambda draw: draw.names(answer="C", foil="A"),
        english="If $A then $B, and if $C then $D. We know that $D fails. So we rule out $answer.",
        chinese="如果$A则$B，如果$C则$D。已知$D不成立。所以可以排除$answer。",
        french="Si $A alors $B, et si $C alors $D. On sait que $D est faux. On exclut $answer.",
        python=EVERY_CASE + "    if $A <= $B and $C <= $D and not $D:\n        assert not $answer",
        math="$A → $B, $C → $D, ¬$D ⟹ ¬$answer.",
        steps="Step 1: $A implies $B\nStep 2: $C implies $D\nStep 3: $D is false\n"
        "Result: not $answer",
    ),
    Concept(
        "De Morgan",
        lambda draw: draw.names(answer="B", foil="C"),
        english="Whatever $C is, it is false that $A or $B holds. That means not $A and not "
        "$answer.",
        chinese="不论$C如何，“$A或$B”不成立。也就是说，非$A并且非$answer。",
        french="Quel que soit $C, il est faux que $A ou $B soit vrai. Cela veut dire non $A et non "
        "$answer.",
        python="for $C, $A, $B in [(1, 0, 0), (0, 0, 1), (0, 1, 0)]:\n"
        "    assert (not ($A or $B)) == (not $A and not $answer)",
        math="$C ∨ ¬$C, ¬($A ∨ $B) ⟹ ¬$A ∧ ¬$answer.",
        steps="Step 1: set $C aside\nStep 2: deny ($A or $B)\nStep 3: move the denial inside\n"
        "Result: not $A and not $answer",
    ),
)
