"""An agent's one way to speak to Shepherd: it can report, ask, and word its commit."""

from collections.abc import Iterator, Sequence

from shepherd_svc.lanes.records import Decision, Run
from shepherd_svc.lanes.sandbox import Sandbox
from shepherd_svc.lanes.site import Site

# It stands first on the agent's PATH. Any agent that has a shell can use it. Its words are few and
# are cut, so that each letter fits in one reading.
_COMMAND = r"""#!/bin/sh
kind=$1
[ $# = 0 ] || shift
[ "$kind" = ask ] || set -- "$*"
case "$kind ${1:+.} $#" in
"report . 1" | "message . 1" | "ask . "?)
    printf '%.16000s\0' $(($# + 1)) "$kind" "$@" >> "${0%/*}/../mailbox" && echo "Noted." ;;
*)
    echo "In a lane: shepherd report TEXT | ask QUESTION [up to 8 OPTIONS] | message TEXT" >&2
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
        while self._letters < _MOST_LETTERS and (letters := list(self._unread())):
            for kind, *words in letters[:_MOST_LETTERS]:
                self.deliver(kind, words)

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

    def _unread(self) -> Iterator[list[str]]:
        """Each letter is the count of its words, and those words, each ended by a NUL."""
        words, at = self._sandbox.get("mailbox", _MOST_BYTES, self._read_to).split(b"\0"), 0
        while words[at].isdigit() and at + 3 <= (end := at + 1 + int(words[at][:9])) < len(words):
            self._read_to += sum(len(each) + 1 for each in words[at:end])
            yield [each.decode(errors="replace") for each in words[at + 1 : end]]
            at = end
