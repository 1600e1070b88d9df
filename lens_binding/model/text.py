"""Text to tokens, as the model's own `to_tokens` does it, but never cut short or given two BOS."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lens_binding.errors import LensError, brief
from lens_binding.stimuli.pairs import Pairs
from lens_binding.stimuli.prompt import Chat, Prompt

MAX_CHARACTERS_PER_TOKEN = 256  # lets a huge prompt be refused before it is tokenised


def tokenise(model: Any, given: Any, rows: Sequence[str] = ()) -> list[Prompt]:
    """One text, or a sequence in which each prompt is text or token ids."""
    items = [given] if isinstance(given, str | Prompt) else list(given)
    if not items:
        raise LensError("There are no prompts. Give at least one.")
    rows = rows or [f"row {index}" for index in range(len(items))]
    special = tuple(model.tokenizer.all_special_tokens) if model.tokenizer else ()
    prompts = [_prompt(model, item, row, special) for item, row in zip(items, rows, strict=True)]
    for prompt in prompts:
        check_fits(model, prompt)
    return prompts


def in_parts(model: Any, given: Iterable[Any], tokens: int) -> Iterator[list[Prompt]]:
    """Tokenised as they are asked for, about so many tokens at a time."""
    part, held = [], 0
    for index, item in enumerate([given] if isinstance(given, str) else given):
        part += tokenise(model, [item], [f"row {index}"])
        if (held := held + len(part[-1])) >= tokens:
            yield part
            part, held = [], 0
    if part:
        yield part


def tokenise_pairs(model: Any, pairs: Any) -> tuple[list[Prompt], list[Prompt]]:
    if not isinstance(pairs, Pairs):
        raise LensError(f"Expected lb.Pairs, not a {type(pairs).__name__}. See lb.Pairs.read.")
    return tokenise(model, pairs.clean, pairs.rows), tokenise(model, pairs.corrupt, pairs.rows)


def check_fits(model: Any, prompt: Prompt, following: int = 0) -> None:
    if len(prompt) + following > model.cfg.n_ctx:
        more = f" and {following} more follow it" if following else ""
        raise LensError(
            f"{prompt} has {len(prompt)} tokens{more}, past the model's context of "
            f"{model.cfg.n_ctx}. Shorten it."
        )


def answer_tokens(
    model: Any, prompt: Prompt, answers: Sequence[str | int]
) -> list[tuple[int, ...]]:
    """Each distinct answer's tokens, as they are when it follows the prompt."""
    words = [answer for answer in answers if isinstance(answer, str)]
    found = [(answer,) for answer in answers if isinstance(answer, int)]
    _check_ids(model, [id_ for (id_,) in found], f"The answer of {prompt}")
    tokens: list[tuple[int, ...]] = [*found]
    if words:
        stem = prompt.text or ""
        texts = [stem, *(stem + word for word in words), *words]
        start, *rest = _tokenizer(model)(texts, add_special_tokens=False, verbose=False).input_ids
        for word, joined, alone in zip(words, rest, rest[len(words) :], strict=False):
            # Alone, some tokenizers add a space; joined, others merge it into the prompt.
            ids = joined[len(start) :] if joined[: len(start)] == start else alone
            if not ids:
                raise LensError(f"The answer {word!r} of {prompt} has no tokens. Change it.")
            tokens.append(tuple(ids))
    check_fits(model, prompt, following=max(map(len, tokens)) - 1)
    return list(dict.fromkeys(tokens))


def chat(model: Any, messages: str | Sequence[Mapping[str, str]], reply: str = "") -> Chat:
    if not _tokenizer(model).chat_template:
        raise LensError(f"{model.cfg.model_name} has no chat template. Give it plain text.")
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    opening = model.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return Chat(opening + reply)


def decode(model: Any, ids: Sequence[int]) -> str:
    if model.tokenizer is None:
        return " ".join(map(str, ids))
    return model.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def continuation(model: Any, prompt: Prompt, ids: Sequence[int]) -> str:
    """Generated tokens as text. Decoded alone, they would lose a SentencePiece leading space."""
    stem, whole = decode(model, prompt.ids), decode(model, [*prompt.ids, *ids])
    follows = model.tokenizer is not None and whole.startswith(stem)
    return whole[len(stem) :] if follows else decode(model, ids)


def stop_tokens(model: Any) -> set[int]:
    """The tokenizer's end-of-text token, and any end-of-turn tokens that the model lists."""
    settings = getattr(getattr(model, "original_model", None), "generation_config", None)
    listed = getattr(settings, "eos_token_id", None)
    ids = [getattr(model.tokenizer, "eos_token_id", None)]
    return {id_ for id_ in ids + (listed if isinstance(listed, list) else []) if id_ is not None}


def _prompt(model: Any, item: Any, row: str, special: tuple[str, ...]) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if isinstance(item, str):
        prompt = _from_text(model, item, row, isinstance(item, Chat) or item.startswith(special))
    else:
        ids = item.tolist() if hasattr(item, "tolist") else item
        if not isinstance(ids, list | tuple) or any(type(id_) is not int for id_ in ids):
            raise LensError(
                f"{row} is {brief(item)}. Give a list of prompts, each of them text, "
                "`lens.chat(messages)` or a list of token ids."
            )
        prompt = Prompt(tuple(ids), row)
    if not prompt.ids:
        raise LensError(f"{prompt} has no tokens. Fill it in or remove it.")
    _check_ids(model, prompt.ids, str(prompt))
    return prompt


def _from_text(model: Any, text: str, row: str, has_own_start: bool) -> Prompt:
    if len(text) > MAX_CHARACTERS_PER_TOKEN * model.cfg.n_ctx:
        raise LensError(
            f"{row} has {len(text)} characters, past the model's context of {model.cfg.n_ctx} "
            "tokens. Shorten it."
        )
    tokenizer = _tokenizer(model)
    bare = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    ids = bare.input_ids
    if not has_own_start and len(ids) <= model.cfg.n_ctx:
        ids = model.to_tokens(text, truncate=False, move_to_device=False)[0].tolist()
    added = len(ids) - len(bare.input_ids)
    has_spans = tokenizer.is_fast and ids[added:] == bare.input_ids
    spans = ((0, 0),) * added + tuple(map(tuple, bare.offset_mapping)) if has_spans else None
    return Prompt(tuple(ids), row, text, spans)


def _tokenizer(model: Any) -> Any:
    if model.tokenizer is None:
        raise LensError("This model has no tokenizer. Give token ids in place of text.")
    return model.tokenizer


def _check_ids(model: Any, ids: Sequence[int], owner: str) -> None:
    size = model.cfg.d_vocab
    if outside := [id_ for id_ in ids if not 0 <= id_ < size]:
        raise LensError(f"{owner} has the token id {outside[0]}. Use ids from 0 to {size - 1}.")
