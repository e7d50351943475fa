"""transformers' Whisper, as the reference for features, logits and tokens. It is not timed."""

from typing import Any

import torch
import transformers

from benchmarks.protocol import LANGUAGE, Job, Setup
from benchmarks.tools import Answer, Call, Tool, saved_arrays


class TransformersSpeech(Tool):
    def __init__(self, setup: Setup) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(setup.threads)
        self.setup = setup
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(setup.model)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            setup.model, dtype=torch.float32
        ).eval()
        self.versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        self._last: tuple[str, Any, Any] = "", None, None

    def prepare(self, job: Job) -> Call:
        if job.targets:
            return lambda: [self._arrays(job.recordings[0], *job.targets or ())]
        return lambda: [self._generate(path, job.num_beams) for path in job.recordings]

    @torch.inference_mode()
    def _encoded(self, path: str) -> tuple[Any, Any]:
        """Keeps the last recording's features and encoding, as several jobs ask for them."""
        from faster_whisper import decode_audio

        if self._last[0] != path:
            rate = self.extractor.sampling_rate
            batch = self.extractor(
                decode_audio(path, rate), sampling_rate=rate, return_tensors="pt"
            )
            features = batch.input_features
            self._last = path, features, self.model.get_encoder()(features).last_hidden_state
        _, features, states = self._last
        # Beam search widens its argument in place, so each call gets a new one.
        return features, transformers.modeling_outputs.BaseModelOutput(last_hidden_state=states)

    @torch.inference_mode()
    def _generate(self, path: str, num_beams: int) -> Answer:
        """The tokens include the four that start the decoder."""
        found = self.model.generate(
            encoder_outputs=self._encoded(path)[1],
            num_beams=num_beams,
            language=LANGUAGE,
            task="transcribe",
            force_unique_generate_call=True,
        )
        return Answer(found[0].tolist())

    @torch.inference_mode()
    def _arrays(self, path: str, tokens: list[int]) -> Answer:
        features, encoded = self._encoded(path)
        output = self.model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens]))
        return saved_arrays(
            self.setup, features=features[0].numpy(), logits=output.logits[0].numpy()
        )
