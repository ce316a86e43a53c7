"""An agent's one way to speak to Shepherd: it can report, ask, and word its commit."""

from collections.abc import Sequence

from shepherd_svc.lanes.records import Decision, Run
from shepherd_svc.lanes.sandbox import Sandbox
from shepherd_svc.lanes.site import Site

# It stands first on the agent's PATH. Any agent that has a shell can use it.
_COMMAND = r"""#!/bin/sh
case "$1 ${2:+.}" in
"report ." | "ask ." | "message .")
    printf '%s\0' "$#" "$@" >> "${0%/*}/../mailbox" && echo "Noted." ;;
*)
    echo "In a lane: shepherd report TEXT | ask QUESTION [OPTION...] | message TEXT" >&2
    exit 1 ;;
esac
"""
_MOST_BYTES, _MOST_LETTERS, _MOST_QUESTIONS, _MOST_OPTIONS = 256 * 1024, 200, 5, 8
_LONGEST_TEXT, _LONGEST_OPTION = 2000, 200


class Mailbox:
    """It blocks."""

    def __init__(self, site: Site, run: Run, sandbox: Sandbox) -> None:
        self.questions = 0
        self.commit_message = ""
        self._site = site
        self._run = run
        self._sandbox = sandbox
        self._read_to = self._letters = 0
        sandbox.put("mailbox", b"")
        sandbox.put("bin/shepherd", _COMMAND.encode(), executable=True)

    def collect(self) -> None:
        """Each letter is the count of its words, and those words, each ended by a NUL."""
        waiting = self._sandbox.get("mailbox", _MOST_BYTES, self._read_to)
        words = waiting.split(b"\0")[:-1]
        while words and words[0].isdigit() and 2 <= (count := int(words[0][:9])) < len(words):
            letter, words = words[: count + 1], words[count + 1 :]
            self._read_to += sum(map(len, letter)) + len(letter)
            kind, *rest = (each.decode(errors="replace") for each in letter[1:])
            self.deliver(kind, rest)

    def deliver(self, kind: str, words: Sequence[str]) -> str:
        self._letters += 1
        if self._letters > _MOST_LETTERS or (kind == "ask" and self.questions >= _MOST_QUESTIONS):
            return "That is too many for one run. It was not passed on."
        run, (first, *options) = self._run, map(self._sandbox.mask, words)
        text = (first if kind == "ask" else " ".join([first, *options]))[:_LONGEST_TEXT]
        if kind == "message":
            self.commit_message = text.strip()
            return "Noted."
        with self._site.editing() as book:
            if kind == "ask":
                self.questions += 1
                choices = [each[:_LONGEST_OPTION] for each in options[:_MOST_OPTIONS]]
                book.add(Decision(lane=run.lane, run=run.id, question=text, options=choices))
            book.note(run.lane, "asked" if kind == "ask" else "report", text)
        return "It waits for the person. End your turn." if kind == "ask" else "Noted."
