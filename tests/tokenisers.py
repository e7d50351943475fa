"""A small tokeniser of each kind, trained on the spot. Each can write all of printable ASCII."""

import functools
import io
import json
import random
import shutil
import string
import tempfile
import warnings
from pathlib import Path

import sentencepiece

MODEL_TYPES = {
    "bart": "bart",
    "mbart": "mbart",
    "mbart50": "mbart",
    "marian": "marian",
    "marian-separate": "marian",
    "m2m_100": "m2m_100",
    "nllb": "m2m_100",
    "pegasus": "pegasus",
    "umt5": "umt5",
    "madlad": "t5",
    "codet5": "t5",
}
NAMES = tuple(MODEL_TYPES)
ENGLISH = (
    "The the small house stands near a quiet river and an old bridge . Children walk to school "
    "every morning , while their parents work in town ; nobody knows what tomorrow brings yes no "
    "true false name value good weather café 12 2024"
)
GERMAN = (
    "Das das kleine Haus steht an einem ruhigen Fluss und einer alten Brücke . Kinder gehen jeden "
    "Morgen zur Schule , während ihre Eltern in der Stadt arbeiten ; niemand weiß was kommt ja "
    "nein Straße gutes Wetter"
)
BOTH = f"{ENGLISH} {GERMAN}"
_ROOT = tempfile.TemporaryDirectory(prefix="tokenisers")


def write_tokeniser(name, folder):
    """Writes the files that transformers saves, and returns its tokeniser, which is shared."""
    tokenizer, saved = _saved(name)
    shutil.copytree(saved, folder, dirs_exist_ok=True)
    return tokenizer


def write_original(name, folder):
    """Writes the files that the model's makers publish, less any tokenizer.json they can spare."""
    folder.mkdir(parents=True, exist_ok=True)
    files = _FILES[name]() | {"config.json": {"model_type": MODEL_TYPES[name]}}
    for file, content in files.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / file).write_bytes(data)
    return load(folder)


def load(folder):
    import transformers

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
        return transformers.AutoTokenizer.from_pretrained(folder)


@functools.cache
def _saved(name):
    root = Path(_ROOT.name) / name
    tokenizer = write_original(name, root / "original")
    tokenizer.save_pretrained(root / "saved")
    return tokenizer, root / "saved"


def _lines(words):
    rng = random.Random(0)
    lines = [" ".join(rng.choices(words.split(), k=8)) for _ in range(200)]
    return [*lines, " ".join(string.digits + string.ascii_letters + string.punctuation)]


@functools.cache
def _sentencepiece(words=BOTH, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_lines(words)),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        hard_vocab_limit=False,
        character_coverage=1.0,
        **{"vocab_size": 260} | options,
    )
    return model.getvalue()


def _pieces(model):
    """All but `<unk>`, `<s>` and `</s>`."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return processor.id_to_piece(list(range(3, len(processor))))


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _byte_level(first, last):
    import tokenizers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(_lines(f"{BOTH} 中文 😀"), 400, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {
        "vocab.json": _numbered([*first, *model["vocab"], *last]),
        "merges.txt": f"#version: 0.2\n{merges}".encode(),
    }


def _codet5():
    sentinels = [f"<extra_id_{n}>" for n in reversed(range(10))]
    options = {"single_word": False, "lstrip": True, "rstrip": False, "normalized": True}
    options["__type"] = "AddedToken"
    return _byte_level(["<pad>", "<s>", "</s>", "<unk>", "<mask>"], sentinels) | {
        "tokenizer_config.json": {
            "tokenizer_class": "RobertaTokenizer",
            "mask_token": {"content": "<mask>", **options},
            "additional_special_tokens": [{"content": each, **options} for each in sentinels],
        },
    }


def _marian(separate):
    source, target = _sentencepiece(ENGLISH), _sentencepiece(GERMAN)
    inputs, outputs = [">>deu<<", ">>nld<<", *_pieces(source)], _pieces(target)
    tables = {"vocab.json": [*inputs, *outputs, "<pad>"]}
    if separate:  # The sizes differ, but a config has only one id for padding.
        inputs.insert(len(outputs), "<pad>")
        tables = {"vocab.json": inputs, "target_vocab.json": [*outputs, "<pad>"]}
    return {
        "source.spm": source,
        "target.spm": target,
        "tokenizer_config.json": {"separate_vocabs": separate},
        **{file: _numbered(["</s>", "<unk>", *each]) for file, each in tables.items()},
    }


def _m2m_100():
    from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

    model = _sentencepiece(model_type="bpe")
    codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    return {
        "sentencepiece.bpe.model": model,
        "vocab.json": _numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(_pieces(model))]),
        "special_tokens_map.json": {"additional_special_tokens": codes},
    }


def _nllb():
    from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

    model = _sentencepiece(model_type="bpe")
    # Without these ids, transformers 5 numbers <mask> before the codes.
    added = enumerate([*FAIRSEQ_LANGUAGE_CODES, "<mask>"], start=len(_pieces(model)) + 4)
    return {
        "sentencepiece.bpe.model": model,
        "tokenizer_config.json": {
            "tokenizer_class": "NllbTokenizer",
            "added_tokens_decoder": {n: {"content": text, "special": True} for n, text in added},
            "extra_special_tokens": FAIRSEQ_LANGUAGE_CODES,
        },
    }


def _umt5():
    import tokenizers
    from tokenizers import decoders

    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    model = _sentencepiece(byte_fallback=True, vocab_size=500, **ids)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    scored = [(processor.id_to_piece(n), processor.get_score(n)) for n in range(len(processor))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, 3, byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 1)]
    )
    sentinels = [f"<extra_id_{n}>" for n in reversed(range(10))]
    tokenizer.add_special_tokens(["<pad>", "</s>", "<s>", "<unk>", *sentinels])
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return {
        "spiece.model": model,
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": {"tokenizer_class": "T5Tokenizer", **roles},
    }


_FILES = {
    "bart": lambda: _byte_level(["<s>", "<pad>", "</s>", "<unk>"], ["<mask>"]),
    "mbart": lambda: {"sentencepiece.bpe.model": _sentencepiece()},
    "mbart50": lambda: {
        "sentencepiece.bpe.model": _sentencepiece(),
        "tokenizer_config.json": {"tokenizer_class": "MBart50Tokenizer"},
    },
    "marian": lambda: _marian(separate=False),
    "marian-separate": lambda: _marian(separate=True),
    "m2m_100": _m2m_100,
    "nllb": _nllb,
    "pegasus": lambda: {
        "spiece.model": _sentencepiece(
            pad_id=0, eos_id=1, unk_id=2, bos_id=-1, user_defined_symbols="<n>"
        )
    },
    "umt5": _umt5,
    "madlad": lambda: {
        "spiece.model": _sentencepiece(user_defined_symbols="<2de>,<2en>,<2fr>,<2zh_Hant>"),
        "tokenizer_config.json": {
            "tokenizer_class": "T5Tokenizer",
            "pad_token": "<s>",
            "extra_ids": 0,
        },
    },
    "codet5": _codet5,
}
