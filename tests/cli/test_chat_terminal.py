"""`moezoo chat` on a real terminal."""

import json
import re
import sys

import pexpect
import pytest
import transformers
from helpers import stock

PASTE = "  if ready: \\\n\tgo()\n/clear\n// done"


@pytest.fixture(scope="module")
def running(checkpoint):
    arguments = ["-m", "moezoo", "chat", str(checkpoint("granitemoe")), "--max-new-tokens", "6"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERM", "xterm")
        child = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120, dimensions=(24, 500))
    child.expect_exact("lists the commands")
    child.expect_exact("> ")
    child.marks_pastes = "\x1b[?2004h" in child.before
    yield child
    child.close(force=True)


@pytest.fixture
def enter(running):
    """enter(keys) -> what the terminal shows until the next prompt"""

    def enter(keys):
        running.send(keys + "\r")
        running.expect(r"\n(\x1b\[\?2004l\r)?(\x1b\[\?2004h)?> ")
        return running.before

    enter("/system")
    enter("/clear")
    return enter


@pytest.fixture
def saved(enter, tmp_path):
    def saved():
        assert "saved to" in enter(f"/save {tmp_path}/a chat.json")
        return [(own["role"], own["content"]) for own in json.loads((tmp_path / "a chat.json").read_text())]

    return saved


def answer(folder, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    new = stock(folder).generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)[0, -6:]
    return tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.extended
def test_pasted_lines_are_one_message(running, enter, saved, checkpoint, is_marked):
    keys = PASTE.replace("\n", "\r")
    shown = enter(f"\x1b[200~{keys}\r\x1b[201~" if is_marked and running.marks_pastes else keys)
    reply = answer(checkpoint("granitemoe"), f"<|user|>{PASTE}<|assistant|>")
    assert "// done" in shown and shown.count("tokens from the cache") == 1
    assert saved() == [("user", PASTE), ("assistant", reply)]


def test_a_typed_line_goes_on_after_a_backslash(running, enter, saved):
    running.send("One\\\r")
    running.expect(r"\n(\x1b\[\?2004l\r)?(\x1b\[\?2004h)?  ")
    enter("Two")
    assert saved()[0] == ("user", "One\nTwo")


def test_a_new_system_message_keeps_the_turns_and_outlasts_clear(enter, saved, checkpoint):
    enter("One")
    assert "tokens from the cache" not in enter("/system Be long.") + enter("/system Be brief.")
    enter("Two")
    first = answer(checkpoint("granitemoe"), "<|user|>One<|assistant|>")
    second = answer(
        checkpoint("granitemoe"), f"<|system|>Be brief.<|user|>One<|assistant|>{first}<|user|>Two<|assistant|>"
    )
    assert [content for _, content in saved()] == ["Be brief.", "One", first, "Two", second]
    enter("/clear")
    assert saved() == [("system", "Be brief.")]
    enter("/system")
    assert saved() == []


def test_a_wrong_command_is_an_error_and_reaches_no_model(enter, saved, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for keys, cause in {
        "/sytem Be brief.": "no command /sytem",
        "/clear the table": "takes nothing",
        "/save": "needs the name",
        f"/save {tmp_path}/notes": "exists",
        f"/save {tmp_path}/absent/chat.json": "No such file",
    }.items():
        assert re.search(f"error: .*{cause}", enter(keys))
    assert saved() == [] and (tmp_path / "notes").read_text() == "mine"


def test_text_may_start_with_a_slash(enter, saved):
    for keys in ("/etc/hosts is what?", "//save me", "// a comment"):
        enter(keys)
    assert [text for role, text in saved() if role == "user"] == ["/etc/hosts is what?", "/save me", "// a comment"]
