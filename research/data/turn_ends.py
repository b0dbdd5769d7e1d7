"""How a chat template ends a reply, and so which token a model must learn in order to stop.

Most templates close each reply. Some write nothing after it, and their models stop at the next turn's first mark.
"""

import re
from dataclasses import dataclass, replace

from equishard.research.data.dialect import QUESTION, trial_call
from equishard.research.data.reply_parts import TAG, Messages, Render, mark, try_render

TEXT = "QZTEXTZQ"
"""Stands for a reply's content. Like a mark, it has only letters."""
CALL = "QZCALLZQ"
"""Stands for a call's arguments."""

_PIECE = re.compile(rf"{TAG.pattern}|.", re.DOTALL)
_WORD = re.compile(rf"\s*(?:{TAG.pattern}|(?:(?!{TAG.pattern})\S)+)")
_FIRST_TAG = re.compile(rf"^\s*{TAG.pattern}\s*")
_LAST_TAG = re.compile(rf"{TAG.pattern}\s*$")


@dataclass(frozen=True)
class _Ending:
    """What a template writes after one kind of reply.

    Attributes:
        closing: whether or not the chat goes on.
        if_last: after the closing, if the chat ends.
        next_mark: the first tag after the closing, if the chat goes on. None if no tag comes first.
        known: False if the template refuses the trial chat.
    """

    closing: str
    if_last: str
    next_mark: str | None
    known: bool = True

    def closed_by(self, stop: str) -> "_Ending":
        """With a closing that ends at `stop`."""
        return replace(self, closing="".join(self.closing.partition(stop)[:2]))


def _shared(text: str, other: str) -> str:
    """The characters and whole tags with which both begin."""
    size = 0
    for ours, theirs in zip(_PIECE.finditer(text), _PIECE.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        size = ours.end()
    return text[:size]


def _ending(render: Render, placeholder: str, chat: Messages, *continuations: Messages) -> _Ending:
    """`chat` ends with the reply. It goes on with the first continuation that the template writes."""
    last = (try_render(render, chat) or "").rpartition(placeholder)
    if not last[1]:
        return _Ending("", "", None, known=False)
    texts = (try_render(render, chat + more) or "" for more in continuations)
    going_on = next((text for text in texts if mark(0) in text and placeholder in text), "".join(last))
    following = going_on.rpartition(placeholder)[2].partition(mark(0))[0]
    closing = _shared(last[2], following)
    word = _WORD.match(following, len(closing))
    return _Ending(closing, last[2][len(closing) :], word[0] if word and word[1] else None)


class TurnEnds:
    """Found from trial chats.

    Args:
        render: takes arranged messages.
        end_token: the tokenizer's, or "".

    Attributes:
        results_inside: a reply's content is written after the results of its calls.
        stops_before_system: a reply has its stop even if a system message follows it.
        knows_calls: the template wrote the trial call, so `after_call` can tell where a call ends.
    """

    def __init__(self, render: Render, end_token: str) -> None:
        reply = {"role": "assistant", "content": TEXT}
        call = trial_call({"key": CALL})
        result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "name": "function", "content": mark(0)}
        question = QUESTION | {"content": mark(0)}
        self._end_token = end_token
        self._text = _ending(render, TEXT, [QUESTION, reply], [question])
        self._call = _ending(render, CALL, [QUESTION, call], [result], [question])
        if _FIRST_TAG.sub("", self._text.if_last).strip() and (stop := _FIRST_TAG.match(self._text.closing)):
            # The template opens another turn even at the end, so the closings hold the start of that turn.
            self._text = self._text.closed_by(stop[0])
            self._call = self._call.closed_by(stop[0])
        spoken = try_render(render, [QUESTION, call | {"content": TEXT}, result]) or ""
        self.results_inside = TEXT in spoken.partition(mark(0))[2]
        system = {"role": "system", "content": mark(0)}
        after = (try_render(render, [QUESTION, reply, system, QUESTION]) or "").partition(TEXT)[2]
        stop_mark = self._text.closing.strip() or (self._text.next_mark or "").strip()
        self.stops_before_system = not after or after.lstrip().startswith(stop_mark)
        self.knows_calls = self._call.known
        self._closes_text = bool(self._text.closing.strip())
        self._closes_calls = self._closes_text or self._call.if_last != self._text.if_last

    def missing_stop(self, last_reply: dict[str, object]) -> str:
        """The mark to add to a chat that ends with this reply, if the template writes none."""
        if self._closes_text or self._text.if_last.strip() or not self._text.known:
            return ""
        ending = self._call if last_reply.get("tool_calls") else self._text
        return ending.next_mark or self._end_token

    def after_text(self, text: str) -> str:
        """`text` follows a reply's content. Returns the part of it that is not the reply's."""
        closing = _shared(text[: len(self._text.closing) + 100], self._text.closing)
        return self._after_stop(text[len(closing) :], stopped=bool(closing.strip()))

    def after_call(self, text: str) -> str:
        """`text` follows a reply's last argument. Returns the part of it that is not the reply's."""
        last_tag = _LAST_TAG.search(self._call.closing)
        if last_tag and last_tag[1] in text:  # the call's id, or the reply's content, may come before it
            rest = text.partition(last_tag[1])[2]
            return self._after_stop(rest.removeprefix(last_tag[0][len(last_tag[1]) :]), self._closes_calls)
        closing = _shared(text[: len(self._call.closing) + 100], self._call.closing)
        return self._after_stop(text[len(closing) :], self._closes_calls and closing == self._call.closing)

    def _after_stop(self, text: str, stopped: bool) -> str:
        if not stopped and (word := _WORD.match(text)):
            text = text[word.end() :]
        return "" if text.strip() == self._end_token else text
