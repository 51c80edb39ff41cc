"""What the dashboard asks before it acts."""

import shlex
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from busrun.console import text
from busrun.notices import printable
from busrun.protocol.arguments import parse_arguments
from busrun.protocol.errors import UsageError
from busrun.protocol.settings import parse_assignment
from busrun.protocol.snapshot import Snapshot


class ConfirmEnd(ModalScreen[bool]):
    BINDINGS = [Binding("y", "dismiss(True)", priority=True), Binding("n,escape,q", "dismiss(False)", priority=True)]

    def __init__(self, worker: str) -> None:
        super().__init__()
        self._worker = worker

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text(f"Terminate {self._worker}? That ends its run.", "bold"))
            yield Static(Text("y terminates, n goes back", "dim"))


class Question(NamedTuple):
    command: str
    title: str
    note: str
    example: str
    parse: Callable[[str], dict[str, Any] | None]
    """From what was typed to the command's arguments. None gives no command."""


def question_for(command: str, snapshot: Snapshot) -> Question:
    def values(typed: str) -> dict[str, Any] | None:
        return {"values": dict(map(parse_assignment, shlex.split(typed)))} if typed else None

    name, params = snapshot.worker, f"Now: {text.pairs(snapshot.params) or 'it has no params'}"
    back = f"It is at step {snapshot.step}. With none, it goes to its last sound checkpoint"
    questions = (
        ("set", f"Set on {name}", params, "lr=1e-4", values),
        ("rollback", f"Roll {name} back to a step or a label", back, "", lambda typed: {"to": typed or None}),
        ("pin", f"Pin {name} under a label", "That checkpoint is never pruned", "good", lambda typed: {"label": typed}),
        ("skip", f"Skip batches of {name}", "For how many steps?", "1", lambda typed: {"n": typed or 1}),
    )
    return next(Question(*each) for each in questions if each[0] == command)


class AskArguments(ModalScreen[dict[str, Any]]):
    BINDINGS = [("escape", "dismiss")]

    def __init__(self, question: Question) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text(self._question.title, "bold"))
            yield Static(Text(self._question.note), id="params")
            yield Input(placeholder=self._question.example)
            yield Static(Text("Enter applies, Esc goes back", "dim"), id="hint")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if not self.is_active:
            # A second Enter came with the first.
            return
        try:
            if (arguments := self._question.parse(event.value.strip())) is not None:
                parse_arguments(self._question.command, arguments)
            self.dismiss(arguments)
        except (UsageError, ValueError) as error:
            self.query_one("#hint", Static).update(Text(printable(str(error)), "red"))


class ChooseMetrics(ModalScreen[list[str]]):
    """Not Textual's SelectionList, whose boxes differ by colour alone."""

    # All have priority, or one would overtake those that came before it in a burst.
    BINDINGS = [
        Binding("space", "toggle_metric", priority=True),
        Binding("enter,m", "choose", priority=True),
        Binding("escape,q", "dismiss", priority=True),
        *(
            Binding(each.key, f"move({each.action!r})", priority=True)
            for each in Binding.make_bindings(OptionList.BINDINGS)
            if each.key != "enter"
        ),
    ]

    def __init__(self, keys: Sequence[str], chosen: Collection[str]) -> None:
        super().__init__()
        self._keys, self._chosen = keys, set(chosen)

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text("Metrics to draw", "bold"))
            yield OptionList(*map(self._label, self._keys), compact=True)
            yield Static(Text("Space chooses, Enter draws, Esc goes back", "dim"))

    async def action_move(self, action: str) -> None:
        await self.query_one(OptionList).run_action(action)

    def action_toggle_metric(self) -> None:
        options = self.query_one(OptionList)
        if (index := options.highlighted) is not None:
            self._chosen ^= {self._keys[index]}
            options.replace_option_prompt_at_index(index, self._label(self._keys[index]))

    def action_choose(self) -> None:
        self.dismiss([key for key in self._keys if key in self._chosen])

    def _label(self, key: str) -> Text:
        return Text(f"[{'x' if key in self._chosen else ' '}] {printable(key)}")
