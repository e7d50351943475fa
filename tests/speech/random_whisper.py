"""Small random Whisper models, saved by transformers, with a token for each byte."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from tests.families.table import randomise

_ROOT = tempfile.TemporaryDirectory(prefix="whisper")
_CONTROLS = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
_MERGES = [("Ġ", "s"), ("Ġs", "m"), ("a", "l"), ("Ġ", "h"), ("o", "u"), ("Ġh", "ou")]
KINDS = {
    "multilingual": {"num_mel_bins": 80, "decoder_layers": 2},
    "turbo": {"num_mel_bins": 128, "encoder_layers": 2},
}


@dataclasses.dataclass(frozen=True)
class Saved:
    folder: Path
    peer: object
    tokenizer: object


@functools.cache
def saved(kind):
    import tokenizers
    import torch
    import transformers

    folder = Path(_ROOT.name) / kind
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    ids = {piece: index for index, piece in enumerate([*pieces, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=_MERGES)
    names = ["startoftranscript", "en", "de", "fr", *_CONTROLS]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.save_pretrained(folder)
    token = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    end = tokenizer.eos_token_id
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 64}
    sizes |= {f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")}
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 64, "vocab_size": len(tokenizer) + 1501}
    roles = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    roles["decoder_start_token_id"] = token["startoftranscript"]
    config = transformers.WhisperConfig(**sizes | KINDS[kind] | roles, begin_suppress_tokens=None)
    torch.manual_seed(0)
    peer = transformers.WhisperForConditionalGeneration(config).eval()
    randomise(peer, end)
    peer.generation_config = transformers.GenerationConfig(
        **roles,
        max_length=64,
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": token[name] for name in ("en", "de", "fr")},
        task_to_id={name: token[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=token["notimestamps"],
        prev_sot_token_id=token["startofprev"],
        max_initial_timestamp_index=50,
        suppress_tokens=[ids["["], ids['"'], *list(token.values())[:-1]],
        begin_suppress_tokens=[ids["Ġ"], end],
    )
    peer.save_pretrained(folder)
    return Saved(folder, peer, tokenizer)
