"""Put the space between a prompt and its answer where tokenizers expect it: on the answer.

"Mary" and " Mary" are different tokens, and spreadsheets drop the space without a word.
"""

import unicodedata

UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "FULLWIDTH")
FOLLOWED_BY_SPACE = ".,:;!?)]%”"


def spaced_answer(prompt: str, answer: str) -> str:
    """The answer as it should follow `prompt.rstrip(" ")`."""
    if answer.isspace():
        return answer
    stem, word = prompt.rstrip(" "), answer.strip(" ")
    typed = stem != prompt or answer.startswith(" ")
    return " " + word if typed or _needs_space(stem, word) else word


def _needs_space(prompt: str, answer: str) -> bool:
    if not _is_word_character(answer[0]):
        return False
    inside_number = prompt[-1].isdigit() or (prompt[-1] in ".,:" and prompt[-2:-1].isdigit())
    if inside_number and answer[0].isdigit():
        return False
    return _is_word_character(prompt[-1]) or prompt[-1] in FOLLOWED_BY_SPACE


def _is_word_character(character: str) -> bool:
    in_word = unicodedata.category(character)[0] in "LMN"
    return in_word and not unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
