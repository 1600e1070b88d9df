"""Every study that comes with the package keeps the plugin contract."""

import pytest

import lens_binding as lb
from lens_binding import registry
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


def set_up_on(device, name, folder):
    """A lens on the study's tiny model, and its other inputs."""
    study, inputs = registry.find(name), INPUTS[name](folder) if name in INPUTS else {}
    if "lens" in inputs:
        model = inputs.pop("lens").model
        if "tuned" in inputs:
            inputs["tuned"] = lb.attach(inputs["tuned"], device=device).model
    elif study.check_model:
        model = study.find_model(study.check_model)
    else:
        model = lb.tiny_lens(words=study.check_words).model
    return lb.attach(model, device=device, progress=False), inputs


@pytest.mark.parametrize("study", lb.studies())
@pytest.mark.slow
def test_the_contract(study, tmp_path):
    lb.check_study(study, **INPUTS[study](tmp_path) if study in INPUTS else {})
