"""The published circuits of GPT-2 small, to set beside what a run finds. They choose nothing."""

import re

import lens_binding as lb

# Wang et al. 2022 (ioi), Hanna et al. 2023 (greater-than) and public tutorials (induction).
CIRCUITS = {
    "ioi": {
        "name mover": "9.9 10.0 9.6",
        "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
        "negative name mover": "10.7 11.10",
        "S-inhibition": "7.3 7.9 8.6 8.10",
        "induction": "5.5 5.8 5.9 6.9",
        "duplicate token": "0.1 0.10 3.0",
        "previous token": "2.2 4.11",
    },
    "greater-than": {"feeds MLPs 8–11": "5.5 6.1 6.9 7.10 8.11 9.1"},
    "induction": {"induction": "5.1 5.5 6.9 7.2 7.10", "previous token": "4.11"},
}
GPT2_NAME = re.compile(r"(^|[/\\]|--)gpt2(-small)?($|[/\\])")


def known_roles(lens: lb.Lens, task: str) -> dict[str, str]:
    """Each published head's role in this task. Empty for any model but GPT-2 small."""
    shape = lens.shape
    is_small = (shape.n_layers, shape.n_heads, shape.d_model) == (12, 12, 768)
    if not (is_small and GPT2_NAME.search(lens.name)):
        return {}
    return {head: role for role, heads in CIRCUITS[task].items() for head in heads.split()}
