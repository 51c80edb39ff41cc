"""Keeping secrets out of what is noted, shown or sent to a tracker. It goes by names, and by passwords in URLs."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from busrun.protocol.names import is_secret

HIDDEN = "***"
OPTION = re.compile(r"--?[^\W\d][^=\s]*")
_ALSO_SECRET = re.compile(
    r"(hf|api|access|auth)_?(token|keys)|authorization|pass(phrase|word|wd)|_pwd$|token\d*$|(^|_)(sig|signature)$", re.I
)
# Anything shorter would be found inside other texts by chance.
_SHORTEST_SECRET = 4
# Of a tokenizer, a data set or an exception.
_HARMLESS = re.compile(
    r"^key_error$|^_*no_|(^|_)((eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|image)_token(_ids?)?|"
    r"(sort|label|metric|text|image|input|target|monitor|group|cache)_key)_*$",
    re.I,
)
_IN_A_URL = re.compile(r"(?<=://)([^/\s:@]*:\S*|[^/\s]*)(?=@)")
_BEFORE_A_VALUE = re.compile(r"""([\w.-]+)["']?\s*[=:]\s*""")
_VALUE = re.compile(r"""(?P<quote>["']).*?(?P=quote)|((Bearer|Basic|Token) +)?[^\s,&;}]+""", re.I)


def names_a_secret(name: str) -> bool:
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name)
    return bool((is_secret(words) or _ALSO_SECRET.search(words)) and not _HARMLESS.search(words))


def masked_text(text: str) -> str:
    text, start, kept = _IN_A_URL.sub(HIDDEN, text), 0, []
    for name in _BEFORE_A_VALUE.finditer(text):
        if name.start() >= start and names_a_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            kept += [text[start : value.start()], HIDDEN]
            start = value.end()
    return "".join([*kept, text[start:]])


def without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def masked(value: Any, name: str = "") -> Any:
    """Of JSON's kinds."""
    if isinstance(value, dict):
        return {key: masked(each, f"{name}.{key}" if names_a_secret(name) else key) for key, each in value.items()}
    if isinstance(value, list):
        return [masked(each, name) for each in value]
    if names_a_secret(name) and value not in (None, True, False, "None", "True", "False"):
        return HIDDEN
    return masked_text(value) if isinstance(value, str) else value


def masked_arguments(arguments: Sequence[str]) -> list[str]:
    def hide(before: str, word: str) -> str:
        name, has_value, _ = word.partition("=")
        if has_value and re.fullmatch(r"[+~\w.-]+", name) and names_a_secret(name):
            return f"{name}={HIDDEN}"
        is_its_value = OPTION.fullmatch(before) and names_a_secret(before) and not word.startswith("--")
        return HIDDEN if is_its_value else masked_text(word)

    return list(map(hide, ["", *arguments], arguments))
