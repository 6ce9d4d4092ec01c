"""Parsing of Lean source, and assembly of a row's header, prompt and text into one attempt."""

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, pairwise, zip_longest
from typing import NamedTuple

from spectral_lens.answers.extraction import extract_first_turn
from spectral_lens.data.source_tables import make_column_argument
from spectral_lens.errors import ParameterError

_NOT_CODE = re.compile(
    r"""(?P<string>(?<![\w'])r(?P<hashes>#*)".*?"(?P=hashes)|"(?:\\.|[^"\\])*")"""
    r"|(?P<character>(?<![\w'])'(?:\\.|[^\\'\n])')|--[^\n]*|/-",
    re.DOTALL,
)
_COMMENT_DELIMITER = re.compile(r"/-|-/")
_MODIFIERS = r"(?:(?:@\[[^\]\n]*\]|private|protected|public|noncomputable|local|scoped)\s+){0,4}"
_DECLARATIONS = (
    "theorem|lemma|example|def|abbrev|instance|structure|class|inductive|axiom|opaque|import"
    "|namespace|section|end|variable|universe|attribute|notation|infix[lr]?|prefix|postfix"
    "|macro|macro_rules|syntax|elab|mutual|partial|unsafe"
)
# `open`, `set_option` and the like are tactics too, so they count only at a line's very start.
_COMMAND = re.compile(
    rf"^(?:[ \t]*{_MODIFIERS}(?:{_DECLARATIONS})|open|set_option|include|#[a-z_]+)(?![\w'.])",
    re.MULTILINE,
)
_THEOREM_KINDS = ("theorem", "lemma", "example")
_DECLARATION = re.compile(
    r"(?:(?<![\w.'`«])(?P<theorem>example(?![\w'.!?])|(?:theorem|lemma)(?=\s+[\w«]))"
    rf"|^[ \t]*{_MODIFIERS}(?P<definition>def|abbrev|instance)(?![\w'.])"
    r"(?:\s*\(priority[^)]*\))?)"
    r"(?:(?<!example)\s+(?:_root_\.)?(?P<name>(?:«[^»]*»|[\w'!?]|\.(?!\{))+))?",
    re.MULTILINE,
)
_ALTERNATIVE = re.compile(r"\| .*=>")
_STATEMENT_TOKEN = re.compile(
    r"(?P<opens>[(\[{⟨⦃])|(?P<closes>[)\]}⟩⦄])|(?P<binds>\b(?:let|have)I?\b)|(?P<defines>:=)"
    r"|(?P<matches>\bmatch\b)|(?P<cases>^[ \t]*\| .*=>|\bwhere\b)",
    re.MULTILINE,
)
_IMPORT = re.compile(r"\s*(?:module\s+)?(?:public |meta )*import +(?:all +)?([\w.'«»]+)")
_PLACEHOLDER = re.compile(r"\b(?:sorry|sorryAx|admit)\b")
# `stop` is also a common variable name, so it counts only where a tactic starts.
_STOP = re.compile(r"(?:\bby|[\n;·])[ \t]*stop(?![\w'.]| *:)")

_FENCE = re.compile(
    r"(?<!\S)/-(?:(?!/-).)*?-/"
    r"|(?P<fence>`{3,}[ \t]*(?P<language>[\w+-]*(?: 4)?)[ \t]*(?:\r?\n|\Z))",
    re.DOTALL,
)
_LEAN = re.compile(r"|lean ?4?|tactics?", re.IGNORECASE)
_THEOREM_IN_PROSE = re.compile(
    r"\b(?:(?:theorem|lemma) +[\w.']+|example|(?:def|abbrev|instance)(?: +[\w.']+)?(?=.*:=))"
    r"(?: :|\s*[({\[][^:)\n]*:)"
)

_INDENT = "  "
_INSTANCE_NAME = "spectral_lens_instance"
_STATEMENT_COLUMN = re.compile(r"statement|theorem|goal|problem|question", re.IGNORECASE)


@dataclass(frozen=True)
class Attempt:
    """One candidate proof, as the sources that Lean compiles.

    Attributes:
        header: The user's lines before the proof, with their imports.
        imports: The modules that the header, the prompt or the proof imports.
        source: The file to check, without its imports.
        reference: The header and the prompt, up to the goal, whose proof is `sorry`.
        goal_name: The name of the goal, or `None` if the prompt states none.
        is_only_goal: Whether the prompt breaks off at the goal, so that earlier `sorry`s may stay.
        required_theorems: The source's theorems that must be proved besides the goal, or `None`
            if the goal is a theorem.
        proof_code: The part of the row's text that is Lean code.
    """

    header: str
    imports: tuple[str, ...]
    source: str
    reference: str
    goal_name: str | None
    is_only_goal: bool
    required_theorems: tuple[str, ...] | None
    proof_code: str


class Declaration(NamedTuple):
    """A theorem, lemma, example, definition or instance, with its offsets in the source."""

    kind: str
    name: str | None
    start: int
    name_end: int
    statement_end: int
    proof_start: int
    end: int
    statement: str
    proof: str

    @property
    def is_theorem(self) -> bool:
        return self.kind in _THEOREM_KINDS

    @property
    def has_placeholder(self) -> bool:
        has_stop = re.search(r"\bby\b", self.proof) and _STOP.search(self.proof)
        return bool(has_stop or _PLACEHOLDER.search(self.proof))

    @property
    def is_unfinished(self) -> bool:
        """Whether the declaration ends before its proof begins."""
        return self.proof.strip() in ("", "by", "where")

    @property
    def is_open(self) -> bool:
        """Whether the proof is left for someone to write."""
        return self.is_unfinished or self.has_placeholder


def build_attempt(row: Mapping[str, object], header: str = "") -> Attempt:
    """Assemble a row of a corpus, after `header` and the row's own `header` if it has one."""
    prompt = _extract_prompt_block(_get_prompt(row))
    proof = _extract_proof_block(_get_string(row, "text"), _find_stated_goal(prompt.code))
    is_contiguous = not prompt.is_closed and not proof.is_opened

    shared_imports, shared_lines = _split_imports(header)
    row_imports, row_lines = _split_imports(_get_string(row, "header"))
    prompt_imports, prompt_code = _split_imports(prompt.code)
    proof_imports, proof_code = _split_imports(proof.code)
    header_imports = (*shared_imports, *row_imports)
    # With an import before it, a proof cannot use `prelude` to replace Lean's own definitions.
    imports = ("Init", *header_imports, *prompt_imports, *proof_imports)

    preamble = _join_sources(shared_lines, row_lines)
    prefix = _join_sources(preamble, prompt_code)
    goal = _select_goal(prefix, prompt_code, proof_code, is_contiguous)
    if goal:
        source = _build_source(prefix, goal, proof_code, is_contiguous)
        reference, goal_name = _build_reference(prefix, goal)
    else:
        _check_statement_columns(row)
        is_continuation = is_contiguous and not _is_standalone(proof_code)
        source = prefix + proof_code if is_continuation else _join_sources(prefix, proof_code)
        reference, goal_name = prefix, None
    is_theorem = goal is not None and goal.is_theorem
    return Attempt(
        header=format_file(header_imports, preamble).strip(),
        imports=tuple(dict.fromkeys(imports)),
        source=source,
        reference=reference,
        goal_name=goal_name,
        is_only_goal=goal is not None and goal.is_unfinished and goal.end == len(prefix),
        required_theorems=None if is_theorem else tuple(_list_theorem_names(source)),
        proof_code=proof.code,
    )


def format_file(imports: tuple[str, ...], source: str) -> str:
    """Return a Lean file with `imports` before `source`."""
    return "".join(f"import {module}\n" for module in imports) + source + "\n"


def mask_non_code(source: str) -> str:
    """Replace comments and the contents of strings with spaces, which preserves offsets."""
    segments = []
    offset = 0
    while match := _NOT_CODE.search(source, offset):
        end = _find_comment_end(source, match.end()) if match[0] == "/-" else match.end()
        blank = re.sub(r"[^\n]", " ", source[match.start() : end])
        if match["string"] or match["character"]:
            blank = f'"{blank[1:-1]}"'
        segments += [source[offset : match.start()], blank]
        offset = end
    return "".join(segments) + source[offset:]


def find_first_command(source: str) -> int:
    """Return the offset of the first command, or `len(source)` if there is none."""
    match = _COMMAND.search(mask_non_code(source))
    return match.start() if match else len(source)


def parse_declarations(source: str) -> list[Declaration]:
    """Parse the declarations that can state a goal. An example has no name; an instance may not."""
    code = mask_non_code(source)
    declarations = []
    keywords = list(_DECLARATION.finditer(code))
    for keyword, next_keyword in zip_longest(keywords, keywords[1:]):
        limit = next_keyword.end() if next_keyword else len(code)
        following = _COMMAND.search(code, keyword.end(), limit) or next_keyword
        end = following.start() if following else len(code)
        statement_end, proof_start = _find_statement_end(code, keyword.end(), end)
        if keyword["definition"] and statement_end == end:
            alternative = _ALTERNATIVE.search(code, keyword.end(), end)
            statement_end = proof_start = alternative.start() if alternative else end
        declaration = Declaration(
            kind=keyword["theorem"] or keyword["definition"],
            name=keyword["name"],
            start=keyword.start(),
            name_end=keyword.end(),
            statement_end=statement_end,
            proof_start=proof_start,
            end=end,
            statement=" ".join(code[keyword.start() : statement_end].split()),
            proof=code[proof_start:end],
        )
        declarations.append(declaration)
    return declarations


def parse_theorems(source: str) -> list[Declaration]:
    """Parse the theorems, lemmas and examples of `source`."""
    return [declaration for declaration in parse_declarations(source) if declaration.is_theorem]


def name_examples(source: str) -> str:
    """Turn examples into definitions, since Lean does not store an example in the module."""
    examples = [theorem for theorem in parse_theorems(source) if theorem.name is None]
    for index, example in reversed(list(enumerate(examples))):
        rest = source[example.start :].removeprefix("example")
        source = f"{source[: example.start]}def {_format_example_name(index)} {rest}"
    return source


def count_tactics(source: str) -> int:
    """Count the tactics in the proofs, by lines and semicolons. A term proof has none.

    Examples:
        >>> count_tactics("example : 1 = 1 ∧ True := by\\n  constructor <;> simp -- done")
        2
    """
    tactic_count = 0
    for theorem in parse_theorems(source):
        _, *blocks = re.split(r"\b(?:by|begin)\b", theorem.proof)
        steps = re.split(r"\n|<;>|;", "\n".join(blocks))
        tactics = [re.sub(r"^[\s·.]*(\|.*?=>)?\s*", "", step) for step in steps]
        tactic_count += sum(1 for tactic in tactics if re.match("[a-zA-Z]", tactic))
    return tactic_count


def _find_comment_end(source: str, start: int) -> int:
    depth = 1
    for token in _COMMENT_DELIMITER.finditer(source, start):
        depth += 1 if token[0] == "/-" else -1
        if depth == 0:
            return token.end()
    return len(source)


def _split_commands(source: str) -> list[str]:
    """Split `source` into commands, each with its preceding comments."""
    code = mask_non_code(source)
    starts = [0, *(command.start() for command in _COMMAND.finditer(code))]
    offsets = [start + len(code[start:end].rstrip()) for start, end in pairwise(starts)]
    ends = {offset for offset in offsets if offset and not code[offset - 1].isspace()}
    bounds = sorted({0, *ends, len(source)})
    return [source[start:end] for start, end in pairwise(bounds)]


def _split_imports(source: str) -> tuple[list[str], str]:
    """Split `source` into its imported modules and the remaining text."""
    code = mask_non_code(source)
    modules = []
    offset = 0
    while match := _IMPORT.match(code, offset):
        modules.append(match[1])
        offset = match.end()
    return modules, source[offset:]


def _find_goal(source: str) -> Declaration | None:
    """Return the last open declaration, or else the last theorem, whose proof may be partial."""
    candidates = [declaration for declaration in parse_declarations(source) if declaration.is_open]
    return next(reversed(candidates or parse_theorems(source)), None)


def _find_statement_end(code: str, start: int, end: int) -> tuple[int, int]:
    """Return the offsets of the statement's end and the proof's start, around the `:=`."""
    depth = 0
    open_bindings = 0
    has_match = False
    for token in _STATEMENT_TOKEN.finditer(code, start, end):
        if token["opens"]:
            depth += 1
        elif token["closes"]:
            depth -= 1
        elif depth > 0:
            continue
        elif token["binds"]:
            open_bindings += 1
        elif token["matches"]:
            has_match = True
        elif token["defines"] and open_bindings:
            open_bindings -= 1
        elif token["defines"]:
            return token.span()
        elif not has_match:
            return token.start(), token.start()
    return end, end


def _list_theorem_names(source: str) -> list[str]:
    """List the names that the theorems of `source` have after `name_examples`."""
    example_names = map(_format_example_name, count())
    return [theorem.name or next(example_names) for theorem in parse_theorems(source)]


def _format_example_name(index: int) -> str:
    return f"spectral_lens_example_{index}"


class _CodeBlock(NamedTuple):
    """Lean code, and whether it has an opening and a closing fence."""

    code: str
    is_opened: bool
    is_closed: bool


def _extract_prompt_block(prompt: str) -> _CodeBlock:
    """Extract the code of `prompt`. Of several blocks, take the last with an open goal."""
    blocks = _split_blocks(prompt, starts_in_code=False)
    fenced = [block for block in blocks if block.is_opened and block.code.strip()]
    goals = {block: goal for block in fenced if (goal := _find_goal(block.code))}
    with_open_goal = [block for block, goal in goals.items() if not block.is_closed or goal.is_open]
    unclosed = [block for block in fenced if not block.is_closed]
    if candidates := with_open_goal or unclosed:
        return candidates[-1]
    fence = next(iter(_find_fences(prompt)), None)
    code = _strip_leading_prose(prompt[: fence.start()] if fence else prompt)
    goal = _find_goal(code)
    if fenced and not (goal and (goal.is_open or not goals)):
        return list(goals or fenced)[-1]
    return _CodeBlock(code, is_opened=False, is_closed=bool(fence))


def _extract_proof_block(output: str, goal: Declaration | None) -> _CodeBlock:
    """Extract the proof from a prover's `output`, outside its thinking blocks.

    That is the last block that restates `goal`; or else the code that continues the prompt; or
    else the last block with a theorem; or else the last block.
    """
    blocks = _split_blocks(extract_first_turn(output), starts_in_code=True)
    blocks = [block for block in blocks if block.code.strip()]
    if not blocks:
        return _CodeBlock("", is_opened=False, is_closed=False)
    with_statement = [block for block in blocks if parse_theorems(block.code)]
    restating = [block for block in blocks if goal and _restates_goal(block.code, goal)]
    if not restating and goal and not blocks[0].is_opened:
        return blocks[0]
    selected = (restating or with_statement or blocks)[-1]
    opening = mask_non_code(selected.code)[: find_first_command(selected.code)].rstrip()
    if opening.endswith((":", ".")) and parse_declarations(selected.code):
        return selected._replace(code=_strip_leading_prose(selected.code))
    return selected


def _restates_goal(code: str, goal: Declaration) -> bool:
    """Return whether `code` declares the name of `goal`. Only Lean can compare the statements."""
    return any(
        declaration.name == goal.name and (goal.name or declaration.kind == goal.kind)
        for declaration in parse_declarations(code)
    )


def _find_fences(text: str) -> list[re.Match[str]]:
    """Find the code fences of `text`, except those inside Lean comments."""
    return [match for match in _FENCE.finditer(text) if match["fence"]]


def _split_blocks(text: str, *, starts_in_code: bool) -> list[_CodeBlock]:
    fences = _find_fences(text)
    if not fences:
        return [_CodeBlock(text, is_opened=False, is_closed=False)]
    blocks = []
    if starts_in_code and _starts_inside_block(text, fences):
        blocks.append(_CodeBlock(text[: fences.pop(0).start()], is_opened=False, is_closed=True))
    while fences:
        opening = fences.pop(0)
        end = fences[0].start() if fences else len(text)
        is_closed = bool(fences) and not fences[0]["language"]
        if is_closed:
            fences.pop(0)
        if _LEAN.fullmatch(opening["language"]):
            blocks.append(
                _CodeBlock(text[opening.end() : end], is_opened=True, is_closed=is_closed)
            )
    return blocks


def _starts_inside_block(text: str, fences: list[re.Match[str]]) -> bool:
    """Return whether the first fence ends a block that began before the text did."""
    languages = [fence["language"] for fence in fences]
    bare_fence_count = next((index for index, name in enumerate(languages) if name), len(languages))
    before = mask_non_code(text[: fences[0].start()]).rstrip()
    return bare_fence_count % 2 == 1 and bool(before) and not before.endswith(":")


def _strip_leading_prose(text: str) -> str:
    start = find_first_command(text)
    if start == len(text) and (theorem := _THEOREM_IN_PROSE.search(text)):
        start = theorem.start()
    is_prose = bool(mask_non_code(text)[:start].strip())
    return text[start:] if is_prose else text


def _find_stated_goal(prompt_code: str) -> Declaration | None:
    """Return the goal of a prompt, unless the prompt leaves its statement to the model."""
    goal = _find_goal(prompt_code)
    return goal if goal and ":" in goal.statement and not goal.statement.endswith(":") else None


def _select_goal(
    prefix: str, prompt_code: str, code: str, is_contiguous: bool
) -> Declaration | None:
    """Return the prompt's declaration that `code` must prove, with its offsets in `prefix`."""
    goal = _find_stated_goal(prompt_code)
    if goal is None:
        return None
    # After an open lemma, a prompt may end in the first tactics of its theorem's proof.
    last = parse_declarations(prompt_code)[-1]
    is_continuation = is_contiguous and not _is_standalone(code)
    if last.is_theorem and last.name and re.match(r"\s*by[ \r]*\n", last.proof):
        goal = last if is_continuation or _restates_goal(code, last) else goal
    if not goal.is_open and _is_standalone(code) and not _restates_goal(code, goal):
        return None  # it is a lemma that the prompt has proved
    by_statement = {
        declaration.statement: declaration for declaration in parse_declarations(prefix)
    }
    return by_statement.get(goal.statement)


def _check_statement_columns(row: Mapping[str, object]) -> None:
    """Raise `ValueError` if a row whose prompt has no goal states one in another column."""
    for column in filter(_STATEMENT_COLUMN.search, row):
        if _find_stated_goal(_extract_prompt_block(_get_string(row, column)).code):
            raise ParameterError(
                f"row {row.get('id')!r} has a Lean statement in the column {column!r}, but proofs "
                "are compared only with the statement in their prompt; use ",
                make_column_argument("prompt", column),
            )


def _get_string(row: Mapping[str, object], column: str) -> str:
    value = row.get(column)
    return value.removeprefix("\ufeff") if isinstance(value, str) else ""


def _get_prompt(row: Mapping[str, object]) -> str:
    """Return the prompt, or a conversation's last user turn with an open goal, or with any goal."""
    messages = json.loads(_get_string(row, "prompt_messages") or "null")
    if not messages:
        return _get_string(row, "prompt")
    turns = [str(message["content"]) for message in messages if message["role"] == "user"]
    goals = [
        (turn, goal) for turn in turns if (goal := _find_goal(_extract_prompt_block(turn).code))
    ]
    goals = [(turn, goal) for turn, goal in goals if goal.is_open] or goals
    return goals[-1][0] if goals else ""


def _build_source(prefix: str, goal: Declaration, code: str, is_contiguous: bool) -> str:
    """Join the prompt with `code`, which may continue or restate its goal."""
    if not _is_standalone(code):
        prefix = prefix[: goal.end] if goal.is_open else prefix
        return _continue_proof(prefix, goal, code, is_contiguous)
    context = _split_commands(prefix[: goal.statement_end])[:-1]
    context = [command for command in context if not _is_reproved(command, code)]
    return _join_sources("".join(context), code)


def _is_reproved(command: str, code: str) -> bool:
    """Return whether `command` is an open declaration that `code` declares again."""
    lemma = _find_goal(command)
    return bool(lemma and lemma.is_open and lemma.name and _restates_goal(code, lemma))


def _build_reference(prefix: str, goal: Declaration) -> tuple[str, str]:
    """Return the prompt up to its goal, with `sorry` as the proof, and the goal's name there."""
    reference = f"{prefix[: goal.statement_end]}\n  := sorry"
    if goal.is_theorem:
        return reference, _list_theorem_names(reference)[-1]
    if goal.name:
        return reference, goal.name
    before, after = reference[: goal.name_end], reference[goal.name_end :]
    return f"{before} {_INSTANCE_NAME} {after}", _INSTANCE_NAME


def _is_standalone(code: str) -> bool:
    """Return whether `code` starts with a command and has a declaration, so continues no proof."""
    leading_code = mask_non_code(code)[: find_first_command(code)]
    return not leading_code.strip() and bool(parse_declarations(code))


def _continue_proof(prefix: str, goal: Declaration, code: str, is_contiguous: bool) -> str:
    """Return `prefix` with `code` as the proof of `goal`, or as the rest of its partial proof."""
    statement = prefix[: goal.statement_end]
    leading_code = mask_non_code(code).lstrip()
    if goal.is_open:
        if leading_code.startswith(":="):
            return statement + code
        if re.match(r"by\b", leading_code):
            return f"{statement}:= {code}"
    if is_contiguous and not goal.has_placeholder:
        return prefix + _restore_indent(prefix, code)
    body = textwrap.indent(textwrap.dedent(code), _INDENT)
    if goal.has_placeholder or goal.statement_end == goal.end:
        return f"{statement}:= by\n{body}"
    return f"{prefix.rstrip()}\n{body}"


def _restore_indent(prefix: str, code: str) -> str:
    """Restore the first tactic's indent, which is lost when a sampler strips its output."""
    ending = re.search(r"\bby(\r?\n)?\Z", prefix)
    if ending is None or not code or code[0].isspace():
        return code
    later_lines = mask_non_code(code[: find_first_command(code)]).partition("\n")[2]
    indent = min(re.findall(r"(?m)^ *(?=\S)", later_lines), key=len, default=_INDENT)
    return indent + code if ending[1] else f"\n{indent}{code}"


def _join_sources(first: str, second: str) -> str:
    """Join two sources, without the commands of `second` that repeat those of `first`."""
    if not first.strip():
        return second
    existing_commands = {_normalize_command(command) for command in _split_commands(first)}
    new_commands = [
        command
        for command in _split_commands(second)
        if _normalize_command(command) not in existing_commands
        or _normalize_command(command).endswith(" in")
    ]
    return first + "\n" + "".join(new_commands)


def _normalize_command(command: str) -> str:
    return " ".join(mask_non_code(command).split())
