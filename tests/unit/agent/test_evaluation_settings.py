"""What we read from a real Trainer: when it evaluates, what that may take, and what drives it."""

import gc
import socket
import weakref

import pytest
import torch
import transformers

from safelaunch.agent.evaluation import loop, settings
from safelaunch.agent.link import link
from safelaunch.protocol.memory import Gathering, MayHelp

ROW = {"input_ids": torch.arange(3, 11), "labels": torch.arange(3, 11)}
VOCABULARY = 40_000
LOGITS_BYTES = 8 * VOCABULARY * 4  # of one row


@pytest.fixture
def sent(monkeypatch):
    messages = []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        monkeypatch.setattr(link, "_socket", ours)
        monkeypatch.setattr(link, "claim_rank", lambda: None)
        monkeypatch.setattr(link, "tell", messages.append)
        monkeypatch.setattr(link, "ask", lambda request, _: messages.append(request))
        yield messages


class Hooked(transformers.Seq2SeqTrainer):
    def evaluation_loop(self, *args, **kwargs):
        return loop.evaluation_loop(transformers.Trainer.evaluation_loop, self, *args, **kwargs)


def make_trainer(folder, rows=2, vocabulary=VOCABULARY, has_metrics=True, **arguments):
    sizes = {"d_model": 4, "d_ff": 4, "d_kv": 2, "num_heads": 1, "num_layers": 1}
    config = transformers.T5Config(vocab_size=vocabulary, decoder_start_token_id=0, **sizes)
    return Hooked(
        transformers.T5ForConditionalGeneration(config),
        transformers.Seq2SeqTrainingArguments(
            folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **arguments
        ),
        train_dataset=[ROW] * 5,
        eval_dataset=[ROW] * rows,
        compute_metrics=(lambda _: {}) if has_metrics else None,
    )


def advice_in(messages):
    return [each.advice for each in messages if isinstance(each, MayHelp)]


def test_generation_is_told_of_its_beams_and_never_of_logits(tmp_path, sent):
    trainer = make_trainer(tmp_path, 2, 64, predict_with_generate=True, generation_num_beams=16)
    trainer.evaluate(max_new_tokens=3)
    assert advice_in(sent) == [
        [
            "lower generation_num_beams from 16",
            "lower per_device_eval_batch_size from 8",
            "lower max_new_tokens from 3",
            "shorten the evaluation's sequences from 8 tokens",
        ],
        ["use less memory in compute_metrics"],
        [],
    ]


def test_beams_are_not_named_where_only_the_loss_is_wanted(tmp_path, sent):
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 1}
    make_trainer(tmp_path, has_metrics=False, **options).evaluate(num_beams=4)
    assert advice_in(sent) == [["shorten the evaluation's sequences from 8 tokens"], []]


def test_logits_are_projected_from_the_first_batches_and_named_once_they_are_large(tmp_path, sent):
    trainer = make_trainer(tmp_path, rows=20, per_device_eval_batch_size=2)
    trainer.evaluate()
    first = next(each for each in sent if isinstance(each, Gathering))
    assert first.held_bytes == pytest.approx(4 * LOGITS_BYTES, rel=0.01)
    assert first.projected_bytes == pytest.approx(20 * LOGITS_BYTES, rel=0.01)
    assert 1 <= settings.guess_need_bytes(trainer, 8) / (2 * first.projected_bytes) < 1.2
    early, *_, in_metrics, at_the_end = advice_in(sent)
    assert "logits" not in " ".join(early) and at_the_end == []
    assert in_metrics[:2] == [
        "use less memory in compute_metrics, which is given 24 MiB",
        "reduce the logits in preprocess_logits_for_metrics",
    ]
    assert "prediction_step" not in vars(trainer)


def test_the_arrays_are_freed_as_the_evaluation_returns(tmp_path, sent):
    trainer, given = make_trainer(tmp_path, vocabulary=16), []
    trainer.compute_metrics = lambda each: given.append(weakref.ref(each.predictions[0])) or {}
    gc.disable()
    try:
        trainer.evaluate()
        assert given[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "arguments",
    [
        {"eval_strategy": "no"},
        {"eval_strategy": "steps", "eval_steps": 3},
        {"eval_strategy": "steps", "eval_steps": 0.25, "eval_delay": 4},
        {"eval_strategy": "epoch"},
        {"eval_strategy": "epoch", "gradient_accumulation_steps": 2, "eval_delay": 2},
        {"eval_strategy": "epoch", "max_steps": 7},
    ],
)
def test_each_evaluation_is_known_a_step_ahead(tmp_path, arguments):
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 2} | arguments
    trainer, foreseen, seen = make_trainer(tmp_path, 1, 16, False, **options), [], []

    class Watching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step < state.max_steps and settings.evaluates_after_next_step(trainer):
                foreseen.append(state.global_step + 1)

        def on_evaluate(self, args, state, control, **_):
            seen.append(state.global_step)

    trainer.add_callback(Watching())
    trainer.train()
    assert foreseen == seen and bool(seen) == (arguments["eval_strategy"] != "no")
