"""Every study that comes with the package keeps the plugin contract."""

import pytest

import lens_binding as lb
from lens_cells import Design
from lens_cells.stimuli.vocabulary import CITIES, NAMES


def with_documents(tmp_path):
    rows = [
        {
            "text": discourse.text,
            "entity": discourse.entities[fact.cell[0] - 1],
            "relation": discourse.relations[fact.cell[1] - 1],
            "attribute": discourse.attribute(fact),
        }
        for discourse in Design(relations=2).generate(12)
        for fact in discourse.facts
    ]
    return {"lens": lb.tiny_lens(words=[*NAMES, *CITIES]), "data": rows}


def with_another_models_run(tmp_path):
    return {"runs": [str(lb.tiny_lens("llama").run("fars", preset="tiny").save(tmp_path / "run"))]}


def with_a_tuned_copy(tmp_path):
    tuned = lb.tiny_lens()
    tuned.weights.edit_permanently(lb.WeightEdit([(("o", 1), tuned.weights["o", 1])]))
    return {"lens": lb.tiny_lens(), "tuned": tuned.model}


INPUTS = {
    "cells.natural": with_documents,
    "fars.models": with_another_models_run,
    "concepts.merge": with_a_tuned_copy,
}


@pytest.mark.parametrize("study", lb.studies())
@pytest.mark.slow
def test_the_contract(study, tmp_path):
    lb.check_study(study, **INPUTS[study](tmp_path) if study in INPUTS else {})
