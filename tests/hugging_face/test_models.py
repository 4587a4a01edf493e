"""Tiny real models, under `Seq2SeqTrainer` and TRL's trainers, and with packing."""

import signal

import datasets
import pytest
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

from tests.examples.test_training import run, start
from tests.probe import with_duplicates
from tests.probe_hugging_face import QUIET, reset_accelerate
from torch_dedup import Blocks, TokenBudget
from torch_dedup.errors import SetupError
from torch_dedup.transformers import deduplicate

SIZE, FIRST = 14, 10  # Record n holds the token FIRST + n.
RECORDS = with_duplicates(SIZE)
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, intermediate_size=16, num_attention_heads=2)
    return AutoModelForCausalLM.from_config(config)


def tokenizer():
    words = ["<pad>", "<end>", "user", "assistant", "say", "no", "6", "7", "8", "9", *(f"w{n}" for n in range(SIZE))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template)


def settings(folder, **options):
    reset_accelerate()
    steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 3, "num_train_epochs": 1}
    return {"output_dir": str(folder), **QUIET, **steps, "bf16": False, "gradient_checkpointing": False, **options}


def turn(role, content):
    return [{"role": role, "content": content}]


def sft(folder, pack=None, **options):
    rows = [{"prompt": turn("user", "say"), "completion": turn("assistant", f"w{n}")} for n in RECORDS]
    args = trl.SFTConfig(**settings(folder, **options))
    trainer = trl.SFTTrainer(
        llama(), args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer()
    )
    return deduplicate(trainer, key="input_ids", pack=pack)


def dpo(folder):
    rows = [
        {"prompt": turn("user", "say"), "chosen": turn("assistant", f"w{n}"), "rejected": turn("assistant", "no")}
        for n in RECORDS
    ]
    args, rows = trl.DPOConfig(**settings(folder)), datasets.Dataset.from_list(rows)
    return deduplicate(trl.DPOTrainer(llama(), llama(), args, train_dataset=rows, processing_class=tokenizer()))


def seq2seq(folder):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, rows = (
        transformers.T5ForConditionalGeneration(config),
        [{"input_ids": [FIRST + n], "labels": [5]} for n in RECORDS],
    )
    args = transformers.Seq2SeqTrainingArguments(**settings(folder))
    return deduplicate(transformers.Seq2SeqTrainer(model, args, train_dataset=rows))


def records_seen(trainer, resume=None):
    seen, step = [], trainer.training_step

    def training_step(model, inputs, *more):
        tokens = inputs["input_ids" if "input_ids" in inputs else "chosen_input_ids"]
        seen.extend((tokens[tokens >= FIRST] - FIRST).tolist())
        return step(model, inputs, *more)

    trainer.training_step = training_step
    trainer.train(resume)
    return seen


@pytest.mark.parametrize("make", [sft, dpo, seq2seq, lambda folder: sft(folder, Blocks(6))])
def test_each_trainer_sees_each_record_once_and_resumes_to_the_same_weights(tmp_path, make):
    whole = make(tmp_path)
    seen = records_seen(whole)
    assert sorted(seen) == list(range(SIZE))
    again = make(tmp_path)
    rest = records_seen(again, str(tmp_path / "checkpoint-3"))
    assert 0 < len(rest) < SIZE and rest == seen[-len(rest) :]
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict())


def test_packed_chats_keep_their_prompts_out_of_the_loss(tmp_path):
    batch = next(iter(sft(tmp_path, TokenBudget(20), max_steps=1).get_train_dataloader()))
    prompts = batch["input_ids"] == tokenizer().convert_tokens_to_ids("say")
    assert prompts.sum() > 1 and (batch["labels"][prompts] == -100).all()
    assert (batch["labels"] >= FIRST).sum() == prompts.sum()


@pytest.mark.filterwarnings("ignore")
def test_rows_that_trl_packed_are_refused(tmp_path):
    with pytest.raises(SetupError, match="pack=Blocks"):
        sft(tmp_path, packing=True, packing_strategy="wrapped", max_length=16)


DOCUMENTS = [{"input_ids": [FIRST + n] + [1 + n % 5] * (n % 4 + 1)} for n in RECORDS]


@pytest.mark.parametrize("pack", [Blocks(64), TokenBudget(64)])
def test_packed_documents_have_the_loss_that_they_have_alone(tmp_path, pack):
    args = TrainingArguments(**settings(tmp_path, learning_rate=0.0, gradient_accumulation_steps=1, max_steps=1))
    trainer = deduplicate(Trainer(llama(), args, train_dataset=DOCUMENTS), pack=pack)
    result = trainer.train()
    alone = [torch.tensor([row]) for row in {tuple(document["input_ids"]) for document in DOCUMENTS}]
    total = sum(llama()(row, labels=row).loss.item() * (row.numel() - 1) for row in alone)
    assert result.global_step == 1
    assert result.training_loss == pytest.approx(total / sum(row.numel() - 1 for row in alone), rel=1e-6)


def test_packing_is_refused_for_a_model_that_lets_documents_meet(tmp_path):
    model = AutoModelForCausalLM.from_config(
        transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2)
    )
    trainer = Trainer(model, TrainingArguments(**settings(tmp_path)), train_dataset=DOCUMENTS)
    with pytest.raises(SetupError, match="attend to the one before"):
        deduplicate(trainer, pack=Blocks(8)).train()


def test_packing_is_refused_where_the_collator_makes_the_labels(tmp_path):
    masking = tokenizer()
    masking.mask_token = "no"
    collator = transformers.DataCollatorForLanguageModeling(masking)
    trainer = Trainer(llama(), TrainingArguments(**settings(tmp_path)), collator, DOCUMENTS)
    with pytest.raises(SetupError, match="makes the labels"):
        deduplicate(trainer, pack=Blocks(8))


def test_the_example_resumes_after_a_kill(tmp_path):
    words = tokenizer()
    words.add_tokens(["0", "1", "2", "3", "4"])
    words.save_pretrained(tmp_path / "model")
    llama().save_pretrained(tmp_path / "model")
    assert start("sft_chats", tmp_path, "model", kill_at=4).wait() == [-signal.SIGKILL]
    output, steps = run("sft_chats", tmp_path, "model")
    assert "Trained on 20 of 50 chats in 5 steps." in output and steps == 3
