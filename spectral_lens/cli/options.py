"""The options that several commands share, and the parsers of their values."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

import spectral_lens as sl
from spectral_lens.config import (
    DEFAULT_MODEL,
    Dtype,
    Graph,
    GraphName,
    GraphTokens,
    HeadAggregation,
    Laplacian,
    Signal,
    SignalSource,
    SolveOn,
)
from spectral_lens.identifiers import Head

if TYPE_CHECKING:
    import pandas as pd

    from spectral_lens.data.corpus import Corpus

_INPUT_FORMATS = (
    "Give JSON Lines, JSON, CSV, TSV, Excel, Parquet, or a .lean, .txt or .md file, compressed or "
    "not; a directory; a quoted pattern such as 'runs/*.jsonl'; or - for standard input."
)

_MODEL_FILES = ("*config.json", "tokenizer.json", "vocab.json", "*_tokens*.json", "*.index.json")


def _describe_input(contents: str) -> Parameter:
    return Parameter(
        help=f"{contents} {_INPUT_FORMATS}", allow_leading_hyphen=True, show_default=False
    )


TextsInput = Annotated[str, _describe_input("The texts to read, in a column called text.")]
PromptsInput = Annotated[str, _describe_input("The problems to solve, in a column called prompt.")]
CandidatesInput = Annotated[
    str, _describe_input("The candidate texts, each with its problem's prompt or group.")
]
LabelledInput = Annotated[str, _describe_input("Texts with labels, or their table from analyze.")]
ScorableInput = Annotated[str, _describe_input("The texts to score, or their table from analyze.")]
PairsInput = Annotated[
    str, _describe_input("Minimal pairs: labelled texts that share a pair, or else a group.")
]
ProofsInput = Annotated[
    str, _describe_input("The proofs, each with its theorem as its prompt or in its text.")
]


@Parameter(name="*", group=Group("Input", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class InputOptions:
    text_column: str | None = None
    """The column of the texts. Every column option also takes a path into nested rows, such as
    doc.solution."""
    candidates_column: str | None = None
    """The column with a list of texts, or an object of texts by author. Each gets its own row."""
    steps_column: str | None = None
    """The column with a list of steps, which become the lines of one text."""
    messages_column: str | None = None
    """The column with a chat that ends with the assistant's reply, which is the text."""
    prompt_column: str | None = None
    """The column of each text's prompt, as plain text or as a chat."""
    id_column: str | None = None
    """The column that gives each row a unique name."""
    label_column: str | None = None
    """The column that says whether each text is valid. Give '' to ignore a column called label."""
    gold_column: str | None = None
    """The column of gold answers. A text is labelled by its final answer, and the grade column
    says why one has no label."""
    answer_column: str | None = None
    """The column of the texts' own final answers, if you have already extracted them."""
    score_column: str | None = None
    """The column of a reward model's probabilities or logits, which rerank then uses."""
    group_column: str | None = None
    """The column of the problem that each text belongs to."""
    author_column: str | None = None
    """The column of who or what wrote each text."""
    group_pattern: str | None = None
    """A regular expression whose first group finds each text's problem in its id or file path."""

    def read_corpus(self, source: object, need_text: bool = True) -> "pd.DataFrame":
        return sl.read_corpus(
            source,
            columns=self._get_column_mapping(),
            group_pattern=self.group_pattern,
            need_text=need_text,
        )

    def read_texts_or_table(self, source: str) -> "Corpus | pd.DataFrame":
        from spectral_lens.storage.tables import read_texts_or_table

        return read_texts_or_table(Path(source), self._get_column_mapping(), self.group_pattern)

    def _get_column_mapping(self) -> dict[str, str]:
        return {
            option.removesuffix("_column"): name
            for option, name in vars(self).items()
            if option.endswith("_column") and name is not None
        }


@Parameter(name="*", group=Group("Model", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str | None = None
    """The model's Hugging Face name, or its directory. Default: a verifier's own model, GPT-2 for
    demo, and otherwise HuggingFaceTB/SmolLM2-135M-Instruct."""
    revision: str | None = None
    """A hub model's branch, tag or commit. Default: a verifier's own commit, or else main."""
    device: str | None = None
    """The model's device: cpu, cuda, cuda:1, mps, or auto for all GPUs. Default: a GPU, if there
    is one."""
    dtype: Dtype | None = None
    """The dtype of the model's weights. Default: a verifier's own, or else float32. On CUDA
    it is bfloat16, except for tracing."""
    memory: float | None = None
    """The memory in GiB to use beyond the model's weights. Default: 80% of what is free."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code on this machine."""
    prepend_bos: Annotated[bool | None, Parameter(negative="--no-bos")] = None
    """Begin each text with the beginning-of-sequence (BOS) token, or without it. Default: as the
    model's tokenizer does."""
    solve_on: SolveOn = "auto"
    """Where graphs are solved when the model is on a GPU. auto takes the CPU's cores for graphs of
    up to 1,024 tokens, and the GPU for larger ones."""

    @property
    def name(self) -> str:
        return self.model or DEFAULT_MODEL

    @property
    def files(self) -> list[Path]:
        """A local model's files that an output could be mistaken for."""
        return [path for pattern in _MODEL_FILES for path in Path(self.name).glob(pattern)]

    @property
    def loading_options(self) -> dict[str, Any]:
        """The options of `Lens.from_pretrained`."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    def load_lens(self, verifier: "sl.Verifier | None" = None) -> "sl.Lens":
        """Load the model. `verifier`, if given, supplies the defaults of the options."""
        if verifier is None:
            return sl.Lens.from_pretrained(self.name, **self.loading_options)
        return verifier.load_lens(self.model, **self.loading_options)


@Parameter(name="*", group=Group("Graph", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class GraphOptions:
    graph: GraphName | None = None
    """How attention becomes a graph. paper (the default) has every token, and response leaves out
    the prompt and the first token. head leaves out the first token, and reads each head's own
    output. The other graph options adjust this choice."""
    laplacian: Laplacian | None = None
    """The graph Laplacian: combinatorial (degrees minus weights), symmetrically normalised, or
    random-walk."""
    aggregation: HeadAggregation | None = None
    """How a layer's heads merge into one graph: by attention mass, uniformly, or by maximum."""
    tokens: GraphTokens | None = None
    """Which tokens are in the graph: all, all but the first, or those after the prompt."""
    source: SignalSource | None = None
    """The vectors on the graph's tokens: the residual stream after or before the block, or a head's
    values or output."""
    signal: Signal | None = None
    """The tokens' vectors as they are, centred, or scaled to unit norm and centred."""
    cutoff: float | None = None
    """The fraction of the spectrum that hfer, the high-frequency energy ratio, counts as low
    frequency. Default: 0.5."""

    def build_graph(self) -> Graph:
        changes = {name: value for name, value in vars(self).items() if value is not None}
        return replace(Graph.named(changes.pop("graph", "paper")), **changes)


def parse_names(text: str | None) -> list[str] | None:
    """Parse a list such as `a,b`."""
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def parse_heads(text: str | None) -> list[Head] | None:
    """Parse a list such as `5.1,6.9`."""
    return [Head.parse(name) for name in parse_names(text) or []] or None


def parse_int_ranges(text: str | None, option: str = "--layers") -> list[int] | None:
    """Parse `text`, the value of `option`, such as `3,10` or `0-5,9`."""
    if text is None:
        return None
    values: list[int] = []
    for item in parse_names(text) or []:
        match = re.fullmatch(r"(?P<first>\d{1,4})(?:-(?P<last>\d{1,4}))?", item)
        span = match and range(int(match["first"]), int(match["last"] or match["first"]) + 1)
        if not span:
            raise ValueError(f"{option} takes integers from 0, such as 3,10 or 0-5; got {text!r}")
        values += span
    return values
