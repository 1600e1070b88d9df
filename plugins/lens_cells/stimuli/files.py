"""Discourses from a table of facts, from the CBR authors' JSON Lines, or from Re-DocRED."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lens_binding as lb
from lens_cells.stimuli.discourse import Discourse, Mention
from lens_cells.stimuli.wikidata import PROPERTIES

FORM_PREFIXES = {"template": "", "table": "t_", "story": "s_"}
ORDER_SUFFIXES = {"canonical": "", "permuted": "_p_cr", "replaced": "_r_cr"}
ATTRIBUTE_LISTS = [f"atts{number}" for number in range(1, 33)]


def read_discourses(
    source: Any,
    *,
    forms: Sequence[str] = ("template",),
    order: str = "canonical",
    skip_unclear: bool = False,
) -> list[Discourse]:
    """The layout is told by its columns. `forms` and `order` choose among the authors' texts."""
    if isinstance(source, list | tuple) and source and isinstance(source[0], Discourse):
        found = list(source)
    elif lb.has_column(source, "vertexset"):
        found = list(_redocred(source))
    elif lb.has_column(source, "ents"):
        found = [d for form in forms for d in _authors(source, form, order, skip_unclear)]
    else:
        found = list(_facts(source, skip_unclear))
    return [discourse for discourse in found if discourse.facts]


def _facts(source: Any, skip_unclear: bool) -> Iterator[Discourse]:
    names = ("entity", "relation", "attribute")
    mentions = defaultdict(list)
    labels: dict[tuple[str, str], str] = {}
    spellings: dict[str, str] = {}
    for where, cells in lb.read_table(source, ["text", *names], ["start", "group", "condition"]):
        # A stray space in one row must not split a discourse, which would change its indices.
        typed = str(cells["text"])
        text = spellings.setdefault(" ".join(unicodedata.normalize("NFKC", typed).split()), typed)
        entity, relation, attribute = (str(cells[name]).strip() for name in names)
        start = _whole_number(where, cells.get("start", ""))
        mentions[text].append(Mention(entity, relation, attribute, start, where))
        for name in ("group", "condition"):
            label = str(cells.get(name, "")).strip()
            if label and labels.setdefault((text, name), label) != label:
                raise lb.LensError(f"{where} gives its text a second {name}, {label!r}. Use one.")
    for text, stated in mentions.items():
        unit, condition = labels.get((text, "group")), labels.get((text, "condition"), "")
        yield Discourse.of(text, stated, unit=unit, condition=condition, skip_unclear=skip_unclear)


def _whole_number(where: str, cell: Any) -> int | None:
    typed = str(cell).strip().removesuffix(".0")  # pandas makes floats of a column with gaps
    if typed and not typed.isdecimal():
        raise lb.LensError(
            f"{where} has the start {cell!r}. Give a whole number, or leave it empty."
        )
    return int(typed) if typed else None


def _authors(source: Any, form: str, order: str, skip_unclear: bool) -> Iterator[Discourse]:
    suffix = ORDER_SUFFIXES[order]
    text_key = f"{FORM_PREFIXES[form]}input{suffix}"
    # The relations are named only in the table's header. Permuting leaves the lists in place.
    table_key = "t_input_r_cr" if order == "replaced" else "t_input"
    required, optional = ["ents", "atts1", text_key], [table_key, *ATTRIBUTE_LISTS]
    for where, cells in lb.read_table(source, required, optional):
        with _malformed(where, "the CBR authors' layout"):
            header = cells.get(table_key, "").partition("||")[0].split("|")[2:]
            lists = [cells[key] for key in ATTRIBUTE_LISTS if key in cells]
            nouns = [n.strip().lower() for n in header] if len(header) == len(lists) else None
            mentions = [
                Mention(entity.strip(), noun, attribute.strip(), where=where)
                for noun, attributes in zip(nouns or ATTRIBUTE_LISTS, lists, strict=False)
                for entity, attribute in zip(cells["ents"], attributes, strict=True)
            ]
            text, unit = cells[text_key].strip(), repr([cells["ents"], lists])
        yield Discourse.of(text, mentions, unit=unit, condition=form, skip_unclear=skip_unclear)


def _redocred(source: Any) -> Iterator[Discourse]:
    """A fact is a tail's first mention, if it has one label and comes after its head's."""
    for where, cells in lb.read_table(source, ["sents", "vertexset", "labels"]):
        with _malformed(where, "Re-DocRED's layout"):
            text, spans = _joined(cells["sents"])
            first = [min(_span(spans, m) for m in mentions) for mentions in cells["vertexset"]]
            labels = {(int(label["h"]), int(label["t"]), label["r"]) for label in cells["labels"]}
            uses = Counter(tail for _, tail, _ in labels)
            kept = sorted((h, t, r) for h, t, r in labels if uses[t] == 1 and first[h] < first[t])
        names = [text[start:stop] for start, stop in first]
        mentions = [
            Mention(names[head], PROPERTIES.get(code, code), names[tail], first[tail][0], where)
            for head, tail, code in kept
        ]
        introduced = {names[head]: first[head][0] for head, _, _ in kept}
        yield Discourse.of(text, mentions, introduced=introduced, skip_unclear=True)


def _joined(sentences: list[list[str]]) -> tuple[str, list[list[tuple[int, int]]]]:
    """Words as running text, and each word's characters in it."""
    text, spans = "", []
    for sentence in sentences:
        row = []
        for word in sentence:
            attached = word in (",", ".", ";", ":", ")", "%", "'s") or text[-1:] in ("", "(")
            text += word if attached else f" {word}"
            row.append((len(text) - len(word), len(text)))
        spans.append(row)
    return text, spans


def _span(spans: list[list[tuple[int, int]]], mention: dict[str, Any]) -> tuple[int, int]:
    words, (start, stop) = spans[int(mention["sent_id"])], map(int, mention["pos"])
    return words[start][0], words[stop - 1][1]


@contextmanager
def _malformed(where: str, layout: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise lb.LensError(
            f"{where} is not in {layout} ({error!r}). Correct or remove it."
        ) from error
