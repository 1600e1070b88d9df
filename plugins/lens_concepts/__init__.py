"""The linear-representation toolbox: read directions, steer with them, and edit weights."""

from lens_concepts.bridging import bridge, copying_accuracy, only_in_keys, without_in_keys
from lens_concepts.dictionaries import Dictionary, learn_atoms, read_atoms
from lens_concepts.editing import (
    project_out,
    unwanted_subspaces,
    weight_difference,
    with_random_signs,
)
from lens_concepts.facts import causal_trace, key_moment, rome
from lens_concepts.memories import key_triggers, largest_sub_updates, sub_updates, value_tokens
from lens_concepts.scores import losses, preference
from lens_concepts.steering import (
    HeadProbes,
    Steering,
    Step,
    concept_vectors,
    in_context_vector,
)
from lens_concepts.tables import example, read_contrasts, read_examples, read_facts
from lens_concepts.tasks import Become, TaskVector, ask, task_vectors
from lens_concepts.vocabulary import analogy, factors, top_token_ids, top_tokens

__all__ = [
    "Become",
    "Dictionary",
    "HeadProbes",
    "Steering",
    "Step",
    "TaskVector",
    "analogy",
    "ask",
    "bridge",
    "causal_trace",
    "concept_vectors",
    "copying_accuracy",
    "example",
    "factors",
    "in_context_vector",
    "key_moment",
    "key_triggers",
    "largest_sub_updates",
    "learn_atoms",
    "losses",
    "only_in_keys",
    "preference",
    "project_out",
    "read_atoms",
    "read_contrasts",
    "read_examples",
    "read_facts",
    "rome",
    "sub_updates",
    "task_vectors",
    "top_token_ids",
    "top_tokens",
    "unwanted_subspaces",
    "value_tokens",
    "weight_difference",
    "with_random_signs",
    "without_in_keys",
]
