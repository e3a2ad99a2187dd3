"""`moezoo chat`: what is typed or pasted, and the commands that start with a slash."""

import json
import os
import re
import select
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from moezoo.cli.text import Decoding, Printer, open_tokenizer, read_prompt
from moezoo.engine.sampling import checkpoint_sampling
from moezoo.hf.model import CausalLM
from moezoo.hf.pretrained import from_pretrained
from moezoo.text.chat import Conversation
from moezoo.text.template import Chat, Message, Template

HELP = """/system TEXT  sets the system message, or without TEXT removes it
/save FILE    writes the messages to a new file, as JSON
/clear        starts afresh, with the same system message
/help         shows this
/exit         leaves, as Ctrl-D does
Ctrl-C stops a reply. Pasted lines are one message, and a typed line that ends with \\ goes on.
To send a message that starts with /word, write //word."""
COMMAND = re.compile(r"(/[\w?-]+)(?:\s+(.*))?", re.DOTALL)  # a path such as /etc/hosts is none
PASTE_GAP = 0.05  # seconds; nobody types on so soon after Enter


class Session:
    def __init__(
        self, model: CausalLM, template: Template, system: str | None, decoding: Decoding, lookup: bool = True
    ) -> None:
        self.lookup = lookup
        self.model = model
        self.template = template
        self.system = system
        self.decoding = decoding
        self.sampling = decoding.sampling(checkpoint_sampling(model.generation_config))
        self.saved: set[Path] = set()
        self.clear()

    def clear(self) -> None:
        self.conversation = Conversation(
            self.model, self.template, self.system, self.decoding.variables, self.decoding.thinking_budget, self.lookup
        )

    def say(self, text: str) -> None:
        conversation = self.conversation
        printer = Printer()
        start = time.perf_counter()
        try:
            conversation.say(text, printer, self.decoding.max_new_tokens, **self.sampling)
        finally:
            printer.end_line()
        counts = f"{conversation.reused_tokens} tokens from the cache, {conversation.new_tokens} new"
        print(f"[{counts} in {time.perf_counter() - start:.1f} s]", file=sys.stderr)

    def set_system(self, text: str | None) -> None:
        opening = [Message("system", text)] if text else []
        self.template.render(Chat([*opening, Message("user", ".")], variables=self.decoding.variables))  # may refuse it
        self.system = text
        self.conversation.messages = opening + [own for own in self.conversation.messages if own.role != "system"]
        print(f"[the system message is {'set' if text else 'removed'}]", file=sys.stderr)

    def save(self, name: str) -> None:
        """It replaces only a file that this chat wrote."""
        path = Path(os.path.expanduser(name)).absolute()
        messages = [dict(role=message.role, content=message.content) for message in self.conversation.messages]
        try:
            with path.open("w" if path in self.saved else "x", encoding="utf-8") as file:
                print(json.dumps(messages, indent=2, ensure_ascii=False), file=file)
        except OSError as error:
            raise ValueError(f"{path} cannot be written ({error.strerror}); choose another name") from error
        self.saved.add(path)
        print(f"[saved to {path}]", file=sys.stderr)

    def run_command(self, name: str, argument: str | None) -> None:
        match name, argument:
            case "/system", _:
                self.set_system(argument)
            case "/save", str(file):
                self.save(file)
            case "/save", None:
                raise ValueError("/save needs the name of a file")
            case "/clear", None:
                self.clear()
            case "/help" | "/?", _:
                print(HELP, file=sys.stderr)
            case "/exit" | "/quit", None:
                raise EOFError
            case "/clear" | "/exit" | "/quit", _:
                raise ValueError(f"{name} takes nothing after it; to send this to the model, start with /{name}")
            case _:
                raise ValueError(f"there is no command {name}; see /help, or start with /{name} to send this as it is")


def chat(name: str, system: str | None, loading: dict[str, Any], decoding: Decoding, lookup: bool) -> None:
    template = Template(open_tokenizer(name, loading))
    template.render(Chat([Message("user", ".")], variables=decoding.variables))  # a bad template fails now
    session = Session(from_pretrained(name, **loading), template, system, decoding, lookup)
    if not sys.stdin.isatty():
        if text := _trimmed(read_prompt("-", None)):
            session.say(text)
        return
    with suppress(ImportError):
        import readline  # gives `input` line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # Python turns it off
    print("/help lists the commands.", file=sys.stderr)
    while True:
        try:
            text = _typed_message()
            if command := COMMAND.fullmatch(text.strip()):
                session.run_command(command[1], command[2])
            elif text:
                session.say(re.sub(r"^/(?=/[\w?-])", "", text))
        except ValueError as error:  # the conversation can go on
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        except EOFError:
            return


def _typed_message() -> str:
    """A terminal that marks a paste gives it as one line. From another, the next line is already waiting."""
    lines = [input("> ")]
    while True:
        if not _is_input_waiting():
            if not lines[-1].endswith("\\"):
                return _trimmed("\n".join(lines))
            lines[-1] = lines[-1][:-1]
        lines.append(input("  "))


def _is_input_waiting() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], PASTE_GAP)[0])
    except OSError:  # the console of an editor has no file descriptor
        return False


def _trimmed(text: str) -> str:
    """The first line keeps its indentation, as the others do."""
    return text.lstrip("\r\n").rstrip()
