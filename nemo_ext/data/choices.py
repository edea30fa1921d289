"""Reads the options of a multiple-choice row, and converts its reference answer to the letter of an option."""

import re
from string import ascii_uppercase as LETTERS
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import Fields
from nemo_ext.data.values import as_text, parse_if_structured

_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
_SEVERAL_LETTERS = re.compile(r"[A-Z](?:(?:[,;、]? ?|,? and )[A-Z]){1,25}")  # as in AC, where both must be chosen
_FORMS = {"letter": "a letter", "index": "an index from 0", "text": "an option's text"}


def read_choices(fields: Fields, answer: Any) -> dict[str, str]:
    """Returns a row's multiple-choice options as a mapping from letter to text, which is empty if it has none.

    The options are in a `choices` or `options` column, or in one column each, such as `A` or `option_a`. `answer` helps
    to decide whether columns named `a` and `b` are options.
    """
    for key in ("choices", "options"):
        if choices := _from_one_column(parse_if_structured(fields.peek(key))):
            fields.take(key)
            return choices
    for prefix in ("", "option_", "choice_"):
        if fields.peek(f"{prefix}a") is None or fields.peek(f"{prefix}b") is None:
            continue
        # Lower-case columns a and b may be the operands of an arithmetic problem, so they need further evidence.
        if prefix or fields.spelling("a").isupper() or (isinstance(answer, str) and _LETTER.fullmatch(answer)):
            return _from_columns(fields, prefix)
    return {}


def with_letters_for_labels(answer: Any, fields: Fields, choices: dict[str, str]) -> Any:
    """Converts a multiple-choice answer that is given as a label or as a mask into option letters.

    A label is an entry of the `label` list stored with the row's options, and gives one letter. A mask has a 0 or 1 for
    each option, and gives a list of letters. Any other answer is returned unchanged.
    """
    is_a_mask = isinstance(answer, list) and len(answer) == len(choices) > 1 and all(each in (0, 1) for each in answer)
    if is_a_mask and any(answer):
        return [letter for letter, is_right in zip(choices, answer, strict=True) if is_right]
    stored = parse_if_structured(fields.peek(fields.first_key("choices", "options") or "choices"))
    labels = stored.get("label") if isinstance(stored, dict) else None
    if isinstance(labels, list) and isinstance(answer, str | int):
        return dict(zip(map(str, labels), choices, strict=False)).get(str(answer).strip(), answer)
    return answer


def _from_one_column(value: Any) -> dict[str, str]:
    """Reads multiple-choice options from one column's list or dict. Returns an empty dict if it holds no options."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # {"label": [...], "text": [...]}
        labels, texts = value.get("label"), value["text"]
        has_letters = isinstance(labels, list) and len(labels) == len(texts) and all(map(_is_letter, labels))
        value = dict(zip(labels, texts, strict=True)) if has_letters else texts  # type: ignore[arg-type]
    if isinstance(value, dict) and all(map(_is_letter, value)):
        options = {key.upper(): text for key, text in sorted(value.items()) if text is not None}
    elif isinstance(value, list):
        if len(value) > len(LETTERS):
            raise UserError(f"the row has {len(value)} options, and there are only {len(LETTERS)} letters")
        options = dict(zip(LETTERS, value, strict=False))
    else:
        return {}
    if not all(isinstance(text, str | int | float) for text in options.values()):
        return {}
    return _without_own_letters({letter: as_text(text, "an option") for letter, text in options.items()})


def _from_columns(fields: Fields, prefix: str) -> dict[str, str]:
    """Reads multiple-choice options from the columns named `prefix` plus a letter, up to the first that is missing."""
    choices = {}
    for letter in LETTERS:
        if (text := fields.first(prefix + letter)) is None:
            break
        choices[letter] = as_text(text, f"the option {letter}")
    return _without_own_letters(choices)


def _is_letter(key: Any) -> bool:
    return isinstance(key, str) and len(key) == 1 and key.upper() in LETTERS


def _without_own_letters(choices: dict[str, str]) -> dict[str, str]:
    """Removes the leading letter from each option's text, as in "A. green", if every option has its letter there."""
    found = [re.fullmatch(rf"\(?{letter}[.):]\s*(.+)", text, re.DOTALL) for letter, text in choices.items()]
    if not all(found):
        return choices
    return {letter: match[1] for letter, match in zip(choices, found, strict=True) if match}


def as_letter(answer: str | int | float, choices: dict[str, str], form: str, warnings: list[str]) -> str:
    """Converts a multiple-choice answer, given as a letter, an index or an option's text, to the option's letter.

    `form` is `data.choice_answer`, which says how the answer is given. Raises `UserError` if the answer names no option
    in that form. With `auto`, an answer that is ambiguous or names no option adds to `warnings`, and the latter is
    returned as text.
    """
    text = as_text(answer, "the answer").strip()
    readings = _readings(text, choices)
    names_several = _SEVERAL_LETTERS.fullmatch(text) and set(filter(str.isupper, text)) <= choices.keys()
    if names_several and not readings and form in ("auto", "letter"):
        return text
    if form != "auto":
        if form not in readings:
            raise UserError(f"the answer {text:.60} names no option, as data.choice_answer={form} reads it")
        return readings[form]
    # A number is most likely an index. A string is most likely a letter or an option's text.
    order = ("letter", "text", "index") if isinstance(answer, str) else ("index", "text")
    possible = [each for each in order if each in readings]
    if not possible:
        warnings.append("the answer names none of the options, and stays as it is; see data.choice_answer")
        return text
    chosen, *others = possible
    if rivals := [other for other in others if readings[other] != readings[chosen]]:
        warnings.append(
            f"the answer is read as {_FORMS[chosen]}, but could be {_FORMS[rivals[0]]}; set data.choice_answer"
        )
    return readings[chosen]


def _readings(text: str, choices: dict[str, str]) -> dict[str, str]:
    """Maps each valid interpretation of a multiple-choice answer to the option letter that it gives.

    The interpretations are `letter`, `index`, `index_from_1` and `text`.
    """
    letters, readings = list(choices), {}
    if (letter := _LETTER.fullmatch(text)) and letter[1].upper() in choices:
        readings["letter"] = letter[1].upper()
    if (both := re.fullmatch(r"\(?([A-Z])[.):]\s*(.+)", text, re.DOTALL)) and choices.get(both[1]) == both[2]:
        readings["letter"] = both[1]
    if re.fullmatch(r"[0-9]{1,2}", text):
        if int(text) < len(letters):
            readings["index"] = letters[int(text)]
        if 1 <= int(text) <= len(letters):
            readings["index_from_1"] = letters[int(text) - 1]
    same = [key for key, option in choices.items() if option.strip() == text]
    alike = [key for key, option in choices.items() if option.strip().casefold() == text.casefold()]
    if same or alike:
        readings["text"] = (same or alike)[0]
    return readings
