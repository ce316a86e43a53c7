import pytest

from tests.support.assistant import calling, results
from tests.support.replies import Answer
from tests.support.screen import Screen
from tests.support.upstream import stalled_stream

IDLE = "Ctrl-D leaves"


@pytest.mark.parametrize(("width", "is_remote"), [(80, False), (160, True)])
def test_a_turn_with_an_approval_a_fold_and_a_stop(desk, mock, width, is_remote):
    (desk.home.path / "notes").write_text("first [red]line\nsecond line")
    desk.ok("provider", "main", "price", 100, 200)
    desk.ok("provider", "main", "set", "context_size", 8000)
    flags = desk.host().flags if is_remote else ()
    markdown = f"# Title\n\n**Bold** [b]x[/b] \x1b[2J\n\n```\n{'y' * 200}END\n```"
    mock.once(calling(("read", {"path": "../notes"})), Answer(list(markdown)), stalled_stream)
    with Screen(desk.home, desk.folder, "--tui", *flags, width=width) as screen:
        screen.answer(IDLE, "Go")
        screen.wait_for("wants to read")
        screen.press("Right", "Enter")
        screen.wait_for("END")
        shown = screen.wait_for(f"% of 8,000 | $0.0050 | Ctrl-O unfolds, {IDLE}")
        assert all(
            text in shown for text in ("main/main-1", "first [red]line", "Bold [b]x[/b] \\x1b[2J")
        )
        assert (results(mock.last)[0][:5], "second line" in shown) == ("first", False)
        screen.press("C-o")
        screen.answer("second line", "Again")
        screen.wait_for("Ctrl-C stops")
        screen.press("C-c")
        screen.wait_for("Stopped.")
        screen.press("/co", "s", "Tab", "Enter")
        screen.wait_for("tokens in")
        screen.press("C-d")
        screen.wait_for("exit code 0")


def test_scrollback(desk, mock):
    desk.home.configure(tui=True)
    desk.ok("provider", "main", "set", "model", "meta-llama/llama-3.3-70b-instruct")
    mock.once(Answer([f"Paragraph {number}.\n\n" for number in range(60)]))
    with Screen(desk.home, desk.folder, width=80) as screen:
        screen.answer(IDLE, "Go")
        screen.wait_for("70b-instruct | context")
        assert "Paragraph 0." not in screen.wait_for("Paragraph 59.")
        screen.press(*["PageUp"] * 6)
        screen.wait_for("Paragraph 0.")


def test_a_problem_at_the_start_is_told_on_the_plain_screen(desk):
    assert "needs a terminal" in desk.home.error("--tui", "-e", "Hi")
    with Screen(desk.home, desk.folder, "--tui", "--disable-tools", "shel") as screen:
        assert "Did you mean 'shell'?" in screen.wait_for("exit code 1")
