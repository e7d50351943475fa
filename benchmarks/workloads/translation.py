"""How right word links, tags and glossaries are on NTREX, and what they cost."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.bench import Bench
from benchmarks.processes import Worker
from benchmarks.protocol import BenchmarkError, Job, Outcome
from benchmarks.trials import Trial
from benchmarks.workloads.corpus import read_pairs, read_sample
from benchmarks.workloads.dictionary import NOUNS, WORDS
from benchmarks.workloads.forced import TASK

SENTENCES, PHRASES = 200, 50
Describe = Callable[[Outcome], dict[str, Any]]

_WORD = re.compile(r"\w+")


def _job(texts: list[str], outputs: list[str] | None = None, **keywords: Any) -> Job:
    search = {} if outputs else {"num_beams": 4}
    keywords = {"prefix": f"{TASK} ", **search, **keywords}
    return Job(
        [[]] * len(texts), max_new_tokens=1024, texts=texts, outputs=outputs, keywords=keywords
    )


def _known_links(english: str, german: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """Yields the dictionary's words that each side has exactly once."""
    ours, theirs = list(_WORD.finditer(english)), list(_WORD.finditer(german))
    for sources, targets in WORDS:
        found = [m for m in ours if m[0] in sources], [m for m in theirs if m[0] in targets]
        if len(found[0]) == len(found[1]) == 1:
            yield found[0][0], found[1][0]


def run_links(bench: Bench) -> None:
    """Aligns NTREX's own translations, and scores the links of the dictionary's words."""
    pairs = [pair for pair in read_sample(bench) if any(_known_links(*pair))]

    def describe(outcome: Outcome) -> dict[str, Any]:
        verdicts = []
        for (english, german), answer in zip(pairs, outcome.texts, strict=True):
            spans = {word["text"]: (word["start"], word["end"]) for word in json.loads(answer)}
            verdicts += [spans.get(b[0]) == a.span() for a, b in _known_links(english, german)]
        return {"texts": len(verdicts), "equal_texts": sum(verdicts)}

    job = _job([english for english, _ in pairs], [german for _, german in pairs])
    trials = [Trial(w, [job], "", _job(["a"], ["a"]), describe) for w in bench.start_workers()]
    bench.measure(trials)


def run(bench: Bench) -> None:
    """Compares beam 4 with `align=True`, with tags and with glossaries to the free search."""
    keys = {form for noun in NOUNS for form in noun.english}
    english = [text for text, _ in read_pairs(bench) if keys & set(_WORD.findall(text))]
    for worker in bench.start_workers():
        free = dict(zip(english, worker.run(_job(english)).texts, strict=True))
        bench.measure(_trials(worker, dict(_spread([p for p in free.items() if _agrees(*p)]))))


def _spread(items: list[Any]) -> list[Any]:
    if len(items) < SENTENCES:
        raise BenchmarkError(f"Only {len(items)} free translations agree with the dictionary.")
    return [items[index * len(items) // SENTENCES] for index in range(SENTENCES)]


def _agrees(english: str, german: str) -> bool:
    """Whether each of the dictionary's nouns has its usual translation, as often as it comes."""
    ours, theirs = _WORD.findall(english.lower()), _WORD.findall(german)
    counts = ((_count(ours, n.english), _count(theirs, n.german)) for n in NOUNS)
    return all(keys == terms for keys, terms in counts if keys) and any(
        _known_links(english, german)
    )


def _count(words: list[str], forms: tuple[str, ...]) -> int:
    return sum(word in forms for word in words)


def _trials(worker: Worker, free: dict[str, str]) -> list[Trial]:
    english = list(free)
    usual = {noun.english[0]: noun.german[0] for noun in NOUNS}
    other = {noun.english[0]: noun.other for noun in NOUNS}
    tagged = _tagged(free)
    cases: dict[str, tuple[Job, Describe]] = {
        "free": (_job(english), lambda outcome: {}),
        "align": (_job(english, align=True), _equal_to(list(free.values()))),
        "tags": (_job([text for text, _ in tagged], placeholders=True), _judge_tags(free, tagged)),
        "glossary that agrees": (_job(english, glossary=usual), _equal_to(list(free.values()))),
        "glossary of other nouns": (_job(english, glossary=other), _judge_terms(english)),
    }
    return [Trial(worker, [job], case, describe=judge) for case, (job, judge) in cases.items()]


def _equal_to(expected: list[str]) -> Describe:
    def describe(outcome: Outcome) -> dict[str, Any]:
        pairs = zip(outcome.texts, expected, strict=True)
        return {"texts": len(expected), "equal_texts": sum(a == b for a, b in pairs)}

    return describe


def _tagged(free: dict[str, str]) -> list[tuple[str, str]]:
    """Puts a pair around a word of each sentence, or two that are neighbours on both sides."""
    tagged, phrases = [], 0
    for index, (english, german) in enumerate(free.items()):
        links = [(*a.span(), *b.span()) for a, b in _known_links(english, german)]
        joined = [
            (a[0], b[1], a[2], b[3])
            for a in links
            for b in links
            if english[a[1] : b[0]] == german[a[3] : b[2]] == " "
        ]
        has_phrase = bool(joined) and phrases < PHRASES
        phrases += has_phrase
        start, end, first, last = joined[0] if has_phrase else links[index % len(links)]
        tagged.append((_in_bold(english, start, end), _in_bold(german, first, last)))
    return tagged


def _in_bold(text: str, start: int, end: int) -> str:
    return f"{text[:start]}<b>{text[start:end]}</b>{text[end:]}"


def _judge_tags(free: dict[str, str], tagged: list[tuple[str, str]]) -> Describe:
    def describe(outcome: Outcome) -> dict[str, Any]:
        texts = outcome.texts
        bare = zip((re.sub("</?b>", "", text) for text in texts), free.values(), strict=True)
        return {
            "texts": len(texts),
            "equal_texts": sum(text == own for text, (_, own) in zip(texts, tagged, strict=True)),
            "ill_formed": sum(not re.fullmatch("[^<]*<b>[^<]+</b>[^<]*", text) for text in texts),
            "changed": sum(text != own for text, own in bare),
        }

    return describe


def _judge_terms(english: list[str]) -> Describe:
    def plain(text: str) -> str:
        return unicodedata.normalize("NFD", text.lower()).encode("ascii", "ignore").decode()

    def describe(outcome: Outcome) -> dict[str, Any]:
        with_terms = without_own = 0
        for source, text in zip(english, outcome.texts, strict=True):
            counts = {n: _count(_WORD.findall(source.lower()), n.english) for n in NOUNS}
            nouns = [noun for noun in NOUNS if counts[noun]]
            # "Firma" has "Firmen" as its plural.
            found = (plain(text).count(plain(n.other).removesuffix("a")) - counts[n] for n in nouns)
            with_terms += min(found) >= 0
            without_own += not any(_count(_WORD.findall(text), noun.german) for noun in nouns)
        return {"texts": len(english), "equal_texts": with_terms, "without_own": without_own}

    return describe
